package waitroom

import (
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/problem"
)

// Only a client that has sent a cookie back joins the queue. A first request is given one and redirected to its own
// URL with this parameter added, which identifies a client that keeps no cookies. The rest are redirected
// once more, to the URL as it was.
const probeParameter = "sluice-room=1"

func isProbe(r *http.Request) bool {
	return r.URL.RawQuery == probeParameter || strings.HasSuffix(r.URL.RawQuery, "&"+probeParameter)
}

// issueCookie answers a request that has no identity with the new identity c.
func (m *middleware) issueCookie(w http.ResponseWriter, r *http.Request, c credential) {
	// The browser may have left a waiter's cookie out of a cross-site request, and a new one would replace it.
	if isCrossSiteForm(r) || isPoll(r) {
		m.writeView(w, r, c, View{State: stateNew, Headline: "One moment", PollAfter: time.Second})
		return
	}
	m.signer.writeCookie(w, r, c)
	if isProbe(r) {
		m.writeView(w, r, c, buildCookielessView())
		return
	}
	redirectProbe(w, r, true)
}

// redirectProbe sends the client to the same URL, with or without the probe. The location is relative, so it cannot name
// another host, and is right behind a proxy or a router that strips a prefix.
func redirectProbe(w http.ResponseWriter, r *http.Request, withProbe bool) {
	requested, err := url.ParseRequestURI(r.RequestURI)
	if err != nil {
		requested = r.URL
	}
	path, query := requested.EscapedPath(), r.URL.RawQuery
	if withProbe {
		query = strings.TrimPrefix(query+"&"+probeParameter, "&")
	} else {
		query = strings.TrimSuffix(strings.TrimSuffix(query, probeParameter), "&")
	}
	location := "./" + path[strings.LastIndex(path, "/")+1:]
	if query != "" {
		location += "?" + query
	}
	w.Header().Set("Location", location)
	problem.Write(w, http.StatusTemporaryRedirect, "Keep the cookie, and follow the redirect to join the waiting room.")
}
