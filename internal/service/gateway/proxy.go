package gateway

import (
	"context"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/clientip"
	"github.com/sluice/sluice/internal/problem"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

const (
	// Request headers for the upstream.
	visitorHeader    = "Sluice-Visitor"
	sessionEndHeader = "Sluice-Session-End"
	// Response headers from the upstream.
	leaveHeader   = "Sluice-Leave"
	failureHeader = "Sluice-Failure"

	connectTimeout = 10 * time.Second
	// idleTimeout is below the 5 s of Node.js, Apache and uvicorn. If the upstream closes first, a request can race with it.
	idleTimeout        = 4 * time.Second
	maxIdleConnections = 1024
	copyBufferBytes    = 32 << 10
)

type proxy struct {
	reverseProxy httputil.ReverseProxy
	upstream     *url.URL
	rewritesHost bool
	proxies      clientip.Resolver
	rooms        map[string]*room
	logger       *slog.Logger
}

func (b *builder) newProxy(ctx context.Context) *proxy {
	transport := &http.Transport{
		DialContext: (&net.Dialer{Timeout: connectTimeout}).DialContext, TLSHandshakeTimeout: connectTimeout,
		MaxIdleConnsPerHost: maxIdleConnections, IdleConnTimeout: idleTimeout, ExpectContinueTimeout: time.Second,
		DisableCompression: true, ForceAttemptHTTP2: true,
	}
	context.AfterFunc(ctx, transport.CloseIdleConnections)
	p := &proxy{upstream: b.Upstream, rewritesHost: b.settings.RewritesHost.Value, proxies: b.proxies, rooms: b.rooms, logger: b.Logger}
	p.reverseProxy = httputil.ReverseProxy{
		Rewrite: p.rewriteRequest, ModifyResponse: p.processResponse, ErrorHandler: p.writeUpstreamError,
		Transport: transport, BufferPool: &bufferPool{}, ErrorLog: slog.NewLogLogger(b.Logger.Handler(), slog.LevelWarn),
	}
	return p
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodConnect {
		problem.Write(w, http.StatusMethodNotAllowed, "CONNECT is not supported.")
		return
	}
	// The outcome stays Failed if the client disconnects before the response.
	current := getExchange(r)
	current.outcome, current.writer, current.responseHeader = ratelimit.Failed, w, maps.Clone(w.Header())
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { current.hasConnection.Store(true) }}
	p.reverseProxy.ServeHTTP(w, r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
}

func (p *proxy) rewriteRequest(request *httputil.ProxyRequest) {
	in, out := request.In, request.Out
	out.URL.RawQuery = in.URL.RawQuery // ReverseProxy drops the parameters that net/url cannot parse
	request.SetURL(p.upstream)
	if !p.rewritesHost {
		out.Host = in.Host
	}
	isTrusted := p.proxies.IsTrustedPeer(in)
	for _, header := range []http.Header{out.Header, out.Trailer} {
		maps.DeleteFunc(header, func(name string, _ []string) bool { return isReservedHeader(name, isTrusted) })
	}
	if isTrusted {
		copyHeaders(out.Header, in.Header, "X-Forwarded-For")
	}
	request.SetXForwarded()
	if isTrusted {
		copyHeaders(out.Header, in.Header, "X-Forwarded-Host", "X-Forwarded-Proto", "Forwarded")
		if out.Header["X-Forwarded-For"] == nil { // the peer is a Unix socket
			copyHeaders(out.Header, in.Header, "X-Forwarded-For")
		}
	}
	if visitor, sessionEnd := waitroom.Visitor(in); visitor != "" {
		out.Header.Set(visitorHeader, visitor)
		out.Header.Set(sessionEndHeader, sessionEnd.UTC().Format(time.RFC3339))
	}
	// After an upgrade to h2c, further requests would reach the upstream without passing through a route.
	if !strings.EqualFold(out.Header.Get("Upgrade"), "websocket") {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	// Transport resends a POST that has one of these keys in canonical case, but the upstream may not deduplicate.
	for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
		if values := out.Header[name]; values != nil {
			out.Header[strings.ToLower(name)] = values
			delete(out.Header, name)
		}
	}
}

// isReservedHeader reports whether a peer may not send this header to the upstream. CGI-style servers, such as those
// of PHP and Python, do not distinguish "_" from "-".
func isReservedHeader(name string, isTrustedPeer bool) bool {
	hyphenated := strings.ReplaceAll(name, "_", "-")
	canonical := http.CanonicalHeaderKey(hyphenated)
	isForwarding := strings.HasPrefix(canonical, "X-Forwarded-") || clientip.IsForwardingHeader(canonical)
	return strings.HasPrefix(canonical, "Sluice-") || isForwarding && (!isTrustedPeer || hyphenated != name)
}

func copyHeaders(destination, source http.Header, names ...string) {
	for _, name := range names {
		if values := source[name]; values != nil {
			destination[name] = values
		}
	}
}

// restoreHeader undoes ReverseProxy's clearing of the header after a 1xx response.
func (e *exchange) restoreHeader() { maps.Copy(e.writer.Header(), e.responseHeader) }

func (p *proxy) processResponse(response *http.Response) error {
	current := getExchange(response.Request)
	current.restoreHeader()
	if !takeFlagHeader(response.Header, failureHeader) {
		current.outcome = ratelimit.OutcomeOf(response.StatusCode)
	}
	if takeFlagHeader(response.Header, leaveHeader) {
		p.endSession(current.writer, response.Request)
	}
	return nil
}

// takeFlagHeader removes a header, and reports whether it was set to anything but "0" or "false".
func takeFlagHeader(header http.Header, name string) bool {
	value := header.Get(name)
	delete(header, name)
	return value != "" && value != "0" && !strings.EqualFold(value, "false")
}

// endSession makes the visitor leave the room that admitted r or, on a route without a room, every room.
func (p *proxy) endSession(w http.ResponseWriter, r *http.Request) {
	leave := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := waitroom.Leave(w, r); err != nil {
			p.logger.Warn("a visitor's session could not be ended, so its slot stays in use until it expires", "error", err)
		}
	})
	if visitor, _ := waitroom.Visitor(r); visitor != "" {
		leave(w, r)
		return
	}
	for _, defined := range p.rooms {
		defined.bypass(leave).ServeHTTP(w, r)
	}
}

func (p *proxy) writeUpstreamError(w http.ResponseWriter, r *http.Request, err error) {
	current := getExchange(r)
	current.restoreHeader()
	// The upstream has not received the request. So it is no failed login, and Retry-After frees its idempotency key.
	if !current.hasConnection.Load() {
		current.outcome = ratelimit.Succeeded
		problem.RetryAfter(w.Header(), time.Second)
	}
	if r.Context().Err() == nil {
		p.logger.Warn("the upstream did not respond", "method", r.Method, "route", r.Pattern, "error", err)
	}
	problem.Write(w, http.StatusBadGateway, "The site did not respond.")
}

// bufferPool spares each response the allocation of a copy buffer.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buffer, isReused := p.pool.Get().(*[copyBufferBytes]byte); isReused {
		return buffer[:]
	}
	return make([]byte, copyBufferBytes)
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[copyBufferBytes]byte)(buffer)) }
