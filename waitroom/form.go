package waitroom

import (
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

const (
	maxDiscardedBody   = 1 << 20
	streamWriteTimeout = 10 * time.Second
)

// isForm reports whether the request's URL may have no page that a GET can load.
func isForm(r *http.Request) bool { return r.Method != http.MethodGet && r.Method != http.MethodHead }

// isCrossSiteForm reports whether a browser leaves SameSite=Lax cookies out of the request.
func isCrossSiteForm(r *http.Request) bool {
	if !isForm(r) {
		return false
	}
	if site := r.Header.Get("Sec-Fetch-Site"); site != "" {
		return site == "cross-site"
	}
	return new(http.CrossOriginProtection).Check(r) != nil // without TLS a browser sends only Origin
}

func isLocalPath(path string) bool {
	return strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "//") && !strings.HasPrefix(path, `/\`)
}

// getReturnURL returns the page that contained the form if it is on this site, and otherwise HomePath.
func (m *middleware) getReturnURL(r *http.Request) string {
	referrer, err := url.Parse(r.Referer())
	if err != nil || referrer.Host == "" || !isLocalPath(referrer.RequestURI()) ||
		referrer.Host != r.Host && r.Header.Get("Sec-Fetch-Site") != "same-origin" {
		return m.HomePath
	}
	return referrer.RequestURI()
}

// needsStream reports whether a browser without JavaScript could update the page in no other way: it can only
// refresh by GET, and no GET route is behind the room.
func (m *middleware) needsStream(r *http.Request, view View) bool {
	return isForm(r) && !m.hasSeenGet.Load() && r.Header.Get("Upgrade-Insecure-Requests") != "" &&
		view.State != stateNew && view.State != stateCookieless
}

// streamViews polls for the visitor and appends each change to the page, until they are admitted. The page then
// refreshes to its ReturnURL. A browser that runs the page's script closes the connection at once.
func (m *middleware) streamViews(w http.ResponseWriter, r *http.Request, c credential, view View) {
	controller, operation := http.NewResponseController(w), "JOIN"
	if m.BeforeJoin != nil {
		operation = "CHECK"
	}
	rejoinReason := ""
	if slices.Contains(rejoinReasons, view.Notice) {
		rejoinReason = view.Notice
	}
	for controller.Flush() == nil && m.client.Sleep(r.Context(), view.PollAfter) == nil {
		ticket, err := m.callRoom(r.Context(), operation, c.visitor)
		next := buildUnavailableView(c)
		if err == nil {
			if ticket.State == Admitted || ticket.State == Absent {
				return
			}
			c = c.applyTicket(ticket, m.getTime())
			next = buildTicketView(ticket, c, rejoinReason)
		}
		next.Title, next.ReturnURL = view.Title, view.ReturnURL
		_ = controller.SetWriteDeadline(time.Now().Add(streamWriteTimeout)) // if unsupported, the server's applies
		if next == view {
			_, err = io.WriteString(w, "\n") // keeps a proxy from closing an idle connection
		} else {
			err = getDefaultPage().ExecuteTemplate(w, "main", next)
		}
		if view = next; err != nil {
			return
		}
	}
}
