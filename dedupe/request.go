package dedupe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/uploads"
)

var errBodyConsumed = errors.New("the request's body was read before the guard could see it")

// A request is one whose body has been read.
type request struct {
	*http.Request
	body []byte
	// fingerprint is a digest of the method, URL and body.
	fingerprint string
}

// callHandler gives a handler the request, with its body unread.
func (r request) callHandler(ctx context.Context, next http.Handler, w http.ResponseWriter) {
	fresh := r.WithContext(ctx)
	if len(r.body) > 0 {
		fresh.Body = io.NopCloser(bytes.NewReader(r.body))
	}
	defer uploads.Remove(fresh, r.Request)
	next.ServeHTTP(w, fresh)
}

// readRequest buffers and fingerprints a request, or refuses it.
func (m *middleware) readRequest(w http.ResponseWriter, r *http.Request) (request, bool) {
	read := request{Request: r}
	var err error
	if read.body, err = readBody(w, r, int64(m.maxBody)); err == nil {
		read.fingerprint, err = computeFingerprint(r, read.body)
	}
	if err != nil {
		m.refuse(w, r, m.newBodyRefusal(err))
	}
	return read, err == nil
}

func (m *middleware) newBodyRefusal(err error) Refusal {
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return Refusal{http.StatusRequestEntityTooLarge, fmt.Sprintf("The body is over %d bytes.", tooLarge.Limit), err}
	}
	if errors.Is(err, errBodyConsumed) {
		m.logWarning("middleware is in the wrong order", err)
		return Refusal{http.StatusInternalServerError, "The request was not carried out.", err}
	}
	return Refusal{http.StatusBadRequest, "The body could not be read.", err}
}

func readBody(w http.ResponseWriter, r *http.Request, maxBytes int64) ([]byte, error) {
	if r.ContentLength > maxBytes {
		return nil, &http.MaxBytesError{Limit: maxBytes}
	}
	if r.Body == nil || r.Body == http.NoBody {
		return nil, nil
	}
	return io.ReadAll(http.MaxBytesReader(w, r.Body, maxBytes))
}

// computeFingerprint returns a digest of the method, URL and body.
func computeFingerprint(r *http.Request, body []byte) (string, error) {
	// Middleware earlier in the chain, such as a CSRF check, may have turned the body into a form. If it kept the body to
	// itself, all requests to one URL would look alike, and all but the first be dropped.
	hasForm := len(r.PostForm) > 0 || r.MultipartForm != nil && len(r.MultipartForm.File) > 0
	if !hasForm && r.MultipartForm == nil && int64(len(body)) < r.ContentLength && len(bytes.TrimSpace(body)) == 0 {
		return "", errBodyConsumed
	}
	sum := sha256.New()
	// RequestURI is what the client sent, before any prefix was stripped. Only a server sets it.
	writeParts(sum, r.Method, normalizeHost(r.Host), cmp.Or(r.RequestURI, r.URL.RequestURI()))
	if boundary := getMultipartBoundary(r); boundary == "" {
		writeParts(sum, body)
	} else if !hasForm {
		// Clients generate a new boundary each time they send a form.
		for piece := range bytes.SplitSeq(body, []byte("--"+boundary)) {
			writeParts(sum, piece)
		}
	}
	if hasForm {
		writeParts(sum, r.PostForm.Encode())
		if err := writeFiles(sum, r.MultipartForm); err != nil {
			return "", err
		}
	}
	return formatDigest(sum.Sum(nil)), nil
}

// normalizeHost leaves out a port or an IP address. Those name one instance, as when a proxy rewrites Host, and a
// duplicate may well reach another.
func normalizeHost(host string) string {
	name := (&url.URL{Host: host}).Hostname()
	if _, err := netip.ParseAddr(name); err == nil {
		return ""
	}
	return strings.ToLower(name)
}

func getMultipartBoundary(r *http.Request) string {
	const family = "multipart/"
	contentType := r.Header.Get("Content-Type")
	if len(contentType) < len(family) || !strings.EqualFold(contentType[:len(family)], family) {
		return ""
	}
	_, parameters, _ := mime.ParseMediaType(contentType) // a malformed type has no boundary
	return parameters["boundary"]
}

func writeFiles(sum hash.Hash, form *multipart.Form) error {
	if form == nil {
		return nil
	}
	for _, field := range slices.Sorted(maps.Keys(form.File)) {
		for _, header := range form.File[field] {
			writeParts(sum, field, header.Filename, strconv.FormatInt(header.Size, 10))
			file, err := header.Open()
			if err != nil {
				return err
			}
			_, err = io.Copy(sum, file)
			if err := errors.Join(err, file.Close()); err != nil {
				return err
			}
		}
	}
	return nil
}

// writeParts puts its length and a colon before each part, so that no two lists of parts read alike.
func writeParts[T string | []byte](sum hash.Hash, parts ...T) {
	length := make([]byte, 0, 24)
	for _, part := range parts {
		sum.Write(append(strconv.AppendInt(length, int64(len(part)), 10), ':'))
		sum.Write([]byte(part))
	}
}

// computeDigest keeps users and their keys out of the names of Redis keys.
func computeDigest(parts ...string) string {
	sum := sha256.New()
	writeParts(sum, parts...)
	return formatDigest(sum.Sum(nil))
}
