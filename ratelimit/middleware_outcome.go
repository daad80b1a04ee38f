package ratelimit

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
)

// MarkFailure has CountFailures count a request whatever its status. It is for a handler that answers a wrong
// password with the form again, or with a redirect.
func MarkFailure(r *http.Request) { ReportFailure(r.Context()) }

// OutcomeOf returns Failed for an HTTP status of 400 or above, and otherwise Succeeded.
func OutcomeOf(status int) Outcome {
	if status >= http.StatusBadRequest {
		return Failed
	}
	return Succeeded
}

func (d *Decision) countsFailures() bool {
	return slices.ContainsFunc(d.checks, func(check layerCheck) bool { return check.CountFailures })
}

// serveAndReportOutcome runs next, and finishes d according to the response status.
func (h *HTTPEnforcer) serveAndReportOutcome(w http.ResponseWriter, r *http.Request, next http.Handler, d *Decision) {
	outcome, isDeferred := Failed, false
	defer func() {
		if !isDeferred {
			d.Done(outcome)
		}
	}()
	recorder := &statusRecorder{ResponseWriter: w}
	next.ServeHTTP(recorder, r)
	switch {
	case recorder.status != 0:
		outcome = OutcomeOf(recorder.status)
	case r.Context().Err() != nil:
		// The handler may have returned because the client disconnected, which is not a success.
	case isStandardWriter(w):
		outcome = Succeeded // net/http sends status 200
	case r.Context().Value(http.ServerContextKey) != nil && r.Context().Done() != nil:
		// A framework such as Echo writes a handler's error after the middleware has returned, and through the
		// recorder. If nothing has been written when the server ends the request, the status is 200.
		isDeferred = true
		recorder.onStatus = func(status int) { d.Done(OutcomeOf(status)) }
		context.AfterFunc(r.Context(), func() { d.Done(Succeeded) })
	default:
		h.unknownStatusLogged.Do(func() {
			h.enforcer.client.GetLogger().Error("sluice: CountFailures cannot see the response status, so it counts every attempt as a failure; "+
				"use the framework's adapter in contrib, or ratelimit.HTTPEnforcer", "limiter", h.layers[0].limiter.name, "writer", reflect.TypeOf(w).String())
		})
	}
}

// isStandardWriter reports whether w is from net/http or httptest, and so not from a framework.
func isStandardWriter(w http.ResponseWriter) bool {
	if recorder, isNested := w.(*statusRecorder); isNested {
		return isStandardWriter(recorder.ResponseWriter)
	}
	writerType := reflect.TypeOf(w)
	return writerType.Kind() == reflect.Pointer && strings.HasPrefix(writerType.Elem().PkgPath(), "net/http")
}

// A statusRecorder records the final status. Handlers reach the rest of the writer through http.ResponseController.
type statusRecorder struct {
	http.ResponseWriter
	status   int
	onStatus func(status int)
}

func (s *statusRecorder) recordStatus(status int) {
	isInformational := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if s.status != 0 || isInformational {
		return
	}
	if s.status = status; s.onStatus != nil {
		s.onStatus(status)
	}
}

func (s *statusRecorder) WriteHeader(status int) {
	s.recordStatus(status)
	s.ResponseWriter.WriteHeader(status)
}

func (s *statusRecorder) Write(body []byte) (int, error) {
	s.recordStatus(http.StatusOK)
	return s.ResponseWriter.Write(body)
}

func (s *statusRecorder) Flush() {
	s.recordStatus(http.StatusOK)
	_ = http.NewResponseController(s.ResponseWriter).Flush() // http.Flusher has no error
}

func (s *statusRecorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffer, err := http.NewResponseController(s.ResponseWriter).Hijack()
	if err == nil {
		s.recordStatus(http.StatusSwitchingProtocols)
	}
	return conn, buffer, err
}

func (s *statusRecorder) Unwrap() http.ResponseWriter { return s.ResponseWriter }
