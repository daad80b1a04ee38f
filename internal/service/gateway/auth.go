package gateway

import (
	"cmp"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/sluice/sluice/internal/clientip"
	"github.com/sluice/sluice/internal/problem"
)

const (
	// refusalStatusHeader is sent as "403" by nginx, whose auth_request turns a 429 into a 500.
	refusalStatusHeader = "Sluice-Refusal-Status"
	// statusHeader then has the status that the client should get.
	statusHeader = "Sluice-Status"
)

// forwardAuth decides the request that a proxy describes, in headers on /auth or as the path below /auth.
type forwardAuth struct {
	routes              *router
	proxies             clientip.Resolver
	logger              *slog.Logger
	untrustedPeerLogged sync.Once
}

func allowRequest(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) }

func (a *forwardAuth) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get(refusalStatusHeader) == "403" {
		w = forbiddenWriter{w}
	}
	// A proxy that appends the path does not overwrite X-Forwarded-Uri, so that header could be the client's.
	if _, path, hasPath := strings.Cut(r.URL.EscapedPath()[1:], "/"); hasPath {
		a.routes.serveRequest(w, r, "/"+path)
		return
	}
	method, uri := r.Header.Get("X-Forwarded-Method"), r.Header.Get("X-Forwarded-Uri")
	switch {
	case !a.proxies.IsTrustedPeer(r):
		// Ignoring the headers would match no route, and so allow every request.
		a.untrustedPeerLogged.Do(func() {
			a.logger.Error("/auth refuses a peer that is not in trusted_proxies", "peer", r.RemoteAddr)
		})
		problem.Write(w, http.StatusForbidden, "The caller of /auth is not in trusted_proxies.")
	case method == "" || uri == "":
		problem.Write(w, http.StatusBadRequest, "/auth needs X-Forwarded-Method and X-Forwarded-Uri, or the request's path after /auth.")
	default:
		described := *r
		described.Method, described.Host = method, cmp.Or(r.Header.Get("X-Forwarded-Host"), r.Host)
		if index := strings.IndexAny(uri, "?#"); index >= 0 {
			uri = uri[:index]
		}
		a.routes.serveRequest(w, &described, uri)
	}
}

// A forbiddenWriter sends every refusal with status 403, and its real status in statusHeader.
type forbiddenWriter struct{ http.ResponseWriter }

func (w forbiddenWriter) WriteHeader(status int) {
	if status >= http.StatusBadRequest {
		w.Header().Set(statusHeader, strconv.Itoa(status))
		status = http.StatusForbidden
	}
	w.ResponseWriter.WriteHeader(status)
}
