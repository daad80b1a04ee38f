package waitroom

import (
	"fmt"
	"html/template"
	"io"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/sluice/sluice/loader"
)

// Options configures Middleware. Only Secrets is required.
type Options struct {
	// Secrets sign the cookie. Each is at least 32 random bytes, and all servers have the same. The first signs
	// and any verifies, so to rotate, add the new one last on every server, and then move it to the front.
	Secrets [][]byte
	// Identify returns the account that a request is from, or "". An account has one queue position on all its devices,
	// and needs no cookie. Someone who signs in while waiting or inside keeps their position or session.
	Identify func(*http.Request) string
	// BeforeJoin runs before a visitor joins the queue, and is where a CAPTCHA or a sign-in goes. If it returns
	// false, it has written the response.
	BeforeJoin func(http.ResponseWriter, *http.Request) bool
	// Bypass reports whether a request skips the room. Its handler can still call Leave. See Paths.
	Bypass func(*http.Request) bool
	// Title names the event on the waiting page. The default is the room's name.
	Title string
	// Page replaces the waiting page. It is executed with a View, and the browser is told to reload it.
	Page *template.Template
	// HomePath is where a visitor goes when admitted, if they reached the waiting page by a form whose own page is
	// unknown. The default is "/".
	HomePath string
	// CookieDomain shares the cookie with subdomains.
	CookieDomain string
	// Timeout is how long a request waits for Redis before it is decided without: a second by default.
	Timeout time.Duration
}

func (o Options) validate() error {
	if len(o.Secrets) == 0 {
		return fmt.Errorf("%w: Secrets is empty, and there is no default", loader.ErrBadArgument)
	}
	for i, secret := range o.Secrets {
		if len(secret) < minSecretBytes {
			return fmt.Errorf("%w: Secrets[%d] has %d bytes, and needs %d", loader.ErrBadArgument, i, len(secret), minSecretBytes)
		}
	}
	if err := (&http.Cookie{Name: "any", Domain: o.CookieDomain}).Valid(); err != nil {
		return fmt.Errorf("%w: CookieDomain %q is not a domain", loader.ErrBadArgument, o.CookieDomain)
	}
	if o.HomePath != "" && !isLocalPath(o.HomePath) {
		return fmt.Errorf("%w: HomePath must start with one slash, not %q", loader.ErrBadArgument, o.HomePath)
	}
	if o.Page != nil {
		if err := o.Page.Execute(io.Discard, View{}); err != nil {
			return fmt.Errorf("%w: Page: %w", loader.ErrBadArgument, err)
		}
	}
	return validateOptionalRange("Timeout", o.Timeout, time.Millisecond, time.Minute)
}

// Paths returns a Bypass for these paths. One that ends in a slash stands for everything below it.
func Paths(paths ...string) func(*http.Request) bool {
	return func(r *http.Request) bool {
		requested := r.URL.Path
		// A router might take /static/../checkout for /checkout.
		if cleaned := path.Clean(requested); requested != cleaned && requested != cleaned+"/" {
			return false
		}
		for _, listed := range paths {
			if requested == listed || strings.HasSuffix(listed, "/") && strings.HasPrefix(requested, listed) {
				return true
			}
		}
		return false
	}
}
