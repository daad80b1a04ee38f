package ratelimit

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"path"
	"strings"

	"github.com/sluice/sluice/internal/clientip"
)

const (
	// anonymousPrefix, and then the client's address, is the subject of a request that lacks its own.
	anonymousPrefix = "anonymous:"
	// preflightPrefix, and then the client's address, is the subject of a CORS preflight.
	preflightPrefix = anonymousPrefix + "preflight:"
	// maxSecretLength has room for a large bearer token.
	maxSecretLength = 8192
)

// A subjectPart returns one thing that identifies a request, or "" if the request lacks it.
type subjectPart func(h *HTTPEnforcer, r *http.Request, next http.Handler) string

// ByAddress makes the client's address the subject, which is the default. Behind a proxy it needs TrustProxies.
//
// Several By options make one subject together: ByRoute and ByAddress limit each client on each route. Where a
// request lacks a header, a cookie or the function's result, its address is used, so it is never unlimited.
func ByAddress() MiddlewareOption {
	return newSubjectOption(nil, func(h *HTTPEnforcer, r *http.Request, _ http.Handler) string { return h.getAddress(r) })
}

// ByHeader makes the Digest of a header the subject. A client can invent values, so authenticate it first, or
// limit its address as well.
func ByHeader(name string) MiddlewareOption {
	name, err := checkFieldName("ByHeader", name)
	name = http.CanonicalHeaderKey(name)
	return newSubjectOption(err, func(_ *HTTPEnforcer, r *http.Request, _ http.Handler) string {
		value := r.Header.Get(name)
		switch name {
		case "Host": // net/http takes it out of the header
			value = strings.ToLower(r.Host)
		case "Authorization": // one credential has many spellings
			if scheme, credential, found := strings.Cut(value, " "); found {
				value = strings.ToLower(scheme) + " " + strings.TrimSpace(credential)
			}
		}
		return digestSecret(value)
	})
}

// ByCookie is ByHeader for a cookie.
func ByCookie(name string) MiddlewareOption {
	name, err := checkFieldName("ByCookie", name)
	return newSubjectOption(err, func(_ *HTTPEnforcer, r *http.Request, _ http.Handler) string {
		if cookie, err := r.Cookie(name); err == nil {
			return digestSecret(cookie.Value)
		}
		return ""
	})
}

// ByRoute makes the pattern of an http.ServeMux the subject, such as "GET /items/{id}". The middleware may
// wrap the mux directly, or a handler in it. Otherwise it is the Digest of the cleaned path; for another router,
// give its pattern to ByFunc.
func ByRoute() MiddlewareOption {
	return newSubjectOption(nil, func(_ *HTTPEnforcer, r *http.Request, next http.Handler) string {
		if mux, ok := next.(*http.ServeMux); ok {
			_, pattern := mux.Handler(r)
			// For a CONNECT that it redirects, the mux gives the client's own path in place of a pattern.
			if r.Method == http.MethodConnect && !strings.HasSuffix(r.URL.Path, "/") && pattern == path.Clean(r.URL.Path)+"/" {
				pattern = ""
			}
			return cmp.Or(pattern, "unmatched")
		}
		if r.Pattern != "" {
			return r.Pattern
		}
		return digestSecret(path.Clean("/" + r.URL.Path))
	})
}

// Everyone makes all requests share one subject, "everyone".
func Everyone() MiddlewareOption {
	return newSubjectOption(nil, func(*HTTPEnforcer, *http.Request, http.Handler) string { return "everyone" })
}

// ByFunc makes a function's result the subject, such as the id of the authenticated user. It appears in the key
// as it is, and so is the subject to give to Peek or Reset. Pass a secret through Digest first.
func ByFunc(subject func(*http.Request) string) MiddlewareOption {
	return newSubjectOption(requireFunction("ByFunc", subject != nil), func(_ *HTTPEnforcer, r *http.Request, _ http.Handler) string {
		return escapeAnonymousPrefix(subject(r))
	})
}

// Digest returns the subject that stands for a secret: the first 16 bytes of its SHA-256, in hexadecimal.
// It returns "" for "".
func Digest(secret string) string {
	if secret == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:16])
}

// digestSecret leaves an over-long secret as it is, to be refused like any over-long subject.
func digestSecret(secret string) string {
	if len(secret) > maxSecretLength {
		return secret
	}
	return Digest(secret)
}

// escapeAnonymousPrefix keeps a user who chooses a name from spending the allowance of an address.
func escapeAnonymousPrefix(name string) string {
	if strings.HasPrefix(name, anonymousPrefix) {
		return anonymousPrefix + name
	}
	return name
}

func newSubjectOption(err error, part subjectPart) MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		l.subjectParts = append(l.subjectParts, part)
		return err
	})
}

var partEscaper = strings.NewReplacer(`\`, `\\`, "|", `\|`)

func (h *HTTPEnforcer) buildSubject(r *http.Request, next http.Handler, parts []subjectPart) string {
	if len(parts) == 0 {
		return h.getAddress(r)
	}
	texts := make([]string, 0, 4)
	for _, part := range parts {
		text := part(h, r, next)
		if text == "" {
			text = anonymousPrefix + h.getAddress(r)
		}
		if len(parts) == 1 {
			return text
		}
		texts = append(texts, partEscaper.Replace(text))
	}
	return strings.Join(texts, "|")
}

func (h *HTTPEnforcer) buildGroup(r *http.Request) string {
	if h.getGroup == nil {
		return ""
	}
	return cmp.Or(escapeAnonymousPrefix(h.getGroup(r)), anonymousPrefix)
}

func (h *HTTPEnforcer) getAddress(r *http.Request) string {
	address, ignoredHeader := h.proxies.ResolveClient(r)
	if ignoredHeader != "" {
		h.ignoredHeaderLogged.Do(func() {
			remedy := "if the proxy is yours, name it with ratelimit.TrustProxies"
			if h.proxies.IsTrustedPeer(r) {
				remedy = "name the header in which the proxy writes the client's address with ratelimit.ProxyHeader"
			}
			h.enforcer.client.GetLogger().Warn("sluice: a forwarding header was ignored, so all clients behind that proxy share one rate limit; "+remedy,
				"limiter", h.layers[0].limiter.name, "peer", r.RemoteAddr, "header", ignoredHeader)
		})
	}
	return clientip.FormatSubject(address, h.ipv6Bits)
}

// isPreflight reports whether r is what a browser sends before a cross-origin call: it has no body and no
// credentials.
func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.ContentLength == 0 &&
		r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != "" &&
		r.Header["Cookie"] == nil && r.Header["Authorization"] == nil
}
