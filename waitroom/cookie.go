package waitroom

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A stage is the visitor's state when a cookie was issued.
type stage uint8

const (
	stageNew stage = iota // has an identity and is not in the queue
	stageWaiting
	stageAdmitted
)

// claims is the fixed-width part of a cookie. Changing it takes a new cookieFormat.
type claims struct {
	Stage stage
	// IsAccount says that Options.Identify named the visitor.
	IsAccount bool
	Opening   int64
	// IssuedMs, in a pass, is from just before Redis confirmed it.
	IssuedMs     int64
	SessionEndMs int64
	// FirstPosition is what progress is measured from.
	FirstPosition int32
}

// A credential is the content of a cookie.
type credential struct {
	claims
	visitor string
}

const (
	cookieFormat   = 1
	minSecretBytes = 32
	// A cookie lasts this long after its visitor was last seen, or their session ended.
	cookieLifetime = 24 * time.Hour
	maxCookieBytes = 1024
	noticeLifetime = time.Minute
)

func (c credential) getExpiry() time.Time {
	return time.UnixMilli(max(c.IssuedMs, c.SessionEndMs)).Add(cookieLifetime)
}

// applyTicket returns the credential for a ticket that was requested at sentAt.
func (c credential) applyTicket(ticket Ticket, sentAt time.Time) credential {
	if ticket.Opening != c.Opening {
		c.FirstPosition = 0
	}
	c.Stage, c.Opening, c.IssuedMs, c.SessionEndMs = stageNew, ticket.Opening, sentAt.UnixMilli(), 0
	switch ticket.State {
	case Admitted:
		c.Stage, c.SessionEndMs = stageAdmitted, sentAt.Add(ticket.SessionLeft).UnixMilli()
	case Waiting:
		c.Stage, c.FirstPosition = stageWaiting, max(c.FirstPosition, int32(ticket.Position))
	}
	return c
}

// A signer writes and reads one room's cookies: the format, the claims, the visitor and an HMAC-SHA256, in base64.
type signer struct {
	name, domain string
	keys         [][]byte // derived from the secrets and the room, so that no other room's cookie passes
}

func newSigner(roomKey, domain string, secrets [][]byte) signer {
	digest := sha256.Sum256([]byte(roomKey))
	s := signer{name: "sluice_room_" + hex.EncodeToString(digest[:4]), domain: domain}
	for _, secret := range secrets {
		s.keys = append(s.keys, computeMAC(secret, []byte(roomKey)))
	}
	return s
}

func computeMAC(key, message []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(message)
	return mac.Sum(nil)
}

func (s signer) encode(c credential) string {
	message, _ := binary.Append([]byte{cookieFormat}, binary.BigEndian, c.claims) // fixed-width fields always encode
	message = append(message, c.visitor...)
	return base64.RawURLEncoding.EncodeToString(append(message, computeMAC(s.keys[0], message)...))
}

func (s signer) decode(value string) (c credential, valid bool) {
	if len(value) > maxCookieBytes {
		return c, false
	}
	bytes, err := base64.RawURLEncoding.Strict().DecodeString(value)
	if err != nil || len(bytes) <= sha256.Size || bytes[0] != cookieFormat {
		return c, false
	}
	message, signed := bytes[:len(bytes)-sha256.Size], bytes[len(bytes)-sha256.Size:]
	for _, key := range s.keys {
		if hmac.Equal(signed, computeMAC(key, message)) {
			length, err := binary.Decode(message[1:], binary.BigEndian, &c.claims)
			c.visitor = string(message[1+length:])
			return c, err == nil
		}
	}
	return c, false
}

func (s signer) readCookie(r *http.Request, now time.Time) (credential, bool) {
	for _, cookie := range r.CookiesNamed(s.name) {
		if c, valid := s.decode(cookie.Value); valid && now.Before(c.getExpiry()) {
			return c, true
		}
	}
	return credential{}, false
}

func (s signer) buildCookie(r *http.Request, name, value string, lifetime time.Duration) *http.Cookie {
	return &http.Cookie{
		Name:     name,
		Value:    value,
		Path:     "/",
		Domain:   s.domain,
		MaxAge:   int(lifetime.Seconds()),
		HttpOnly: true,
		SameSite: http.SameSiteLaxMode,
		// A client that forges the header only makes its own cookie stricter.
		Secure: r.TLS != nil || strings.EqualFold(r.Header.Get("X-Forwarded-Proto"), "https"),
	}
}

// persistNotice stores a new rejoin reason in a cookie of its own, so that it survives the page's refreshes. If reason
// is empty, it returns the one that was stored within noticeLifetime.
func (s signer) persistNotice(w http.ResponseWriter, r *http.Request, reason string, now time.Time) string {
	name := s.name + "_notice"
	if reason != "" {
		http.SetCookie(w, s.buildCookie(r, name, reason+"."+strconv.FormatInt(now.UnixMilli(), 10), noticeLifetime))
		return reason
	}
	for _, cookie := range r.CookiesNamed(name) {
		stored, digits, _ := strings.Cut(cookie.Value, ".")
		storedMs, _ := strconv.ParseInt(digits, 10, 64) // 0 has expired
		if slices.Contains(rejoinReasons, stored) && now.Sub(time.UnixMilli(storedMs)) < noticeLifetime {
			return stored
		}
	}
	return ""
}

// writeCookie sets the cookie, and replaces one that this response already sets.
func (s signer) writeCookie(w http.ResponseWriter, r *http.Request, c credential) {
	cookie := s.buildCookie(r, s.name, s.encode(c), c.getExpiry().Sub(time.UnixMilli(c.IssuedMs)))
	// A pass must arrive with the POST by which a payment provider returns its visitor. It authenticates nobody, so that
	// does not weaken CSRF protection. Browsers reject SameSite=None without Secure.
	if c.Stage == stageAdmitted {
		cookie.SameSite = http.SameSiteDefaultMode
		if cookie.Secure {
			cookie.SameSite = http.SameSiteNoneMode
		}
	}
	header := w.Header()
	lines := []string{cookie.String()}
	for _, line := range header.Values("Set-Cookie") {
		if !strings.HasPrefix(line, s.name+"=") {
			lines = append(lines, line)
		}
	}
	header["Set-Cookie"] = lines
	markPrivate(header)
}

// markPrivate bars shared caches, which would hand a pass to everyone, and keeps an outer handler's other directives.
func markPrivate(header http.Header) {
	directives := []string{"private"}
	for directive := range strings.SplitSeq(strings.Join(header.Values("Cache-Control"), ","), ",") {
		directive = strings.TrimSpace(directive)
		if directive != "" && !strings.EqualFold(directive, "public") && !strings.EqualFold(directive, "private") {
			directives = append(directives, directive)
		}
	}
	header.Set("Cache-Control", strings.Join(directives, ", "))
}
