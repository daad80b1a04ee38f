package ratelimit

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/loader"
)

// maxPause bounds what one Retry-After can do to the whole fleet.
const maxPause = time.Hour

// Transport is an http.RoundTripper that paces outgoing requests, across all processes that share its limiter.
// A LeakyBucket spaces them evenly and in order.
//
// Each request waits as Limiter.WaitN does, within its context and the http.Client's Timeout. If that fails,
// because there is no turn in time or Redis is down, the request is not sent.
//
// A response of status 429 with Retry-After is returned to the caller, and pauses the subject in every process for
// that long, up to an hour.
type Transport struct {
	Limiter *Limiter
	// Base sends the requests. Nil means http.DefaultTransport.
	Base http.RoundTripper
	// Subject says whose limit a request uses. Nil means its host name, in lower case and without the port.
	Subject func(*http.Request) string
	// Cost says how many units a request takes. Nil means 1, and a request of cost 0 does not wait.
	Cost func(*http.Request) int64
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	subject := strings.ToLower(r.URL.Hostname())
	if t.Subject != nil {
		subject = t.Subject(r)
	}
	result, err := t.waitForTurn(r, subject)
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close() // a RoundTripper must, even when it sends nothing
		}
		return nil, err
	}
	response, err := t.getBase().RoundTrip(r)
	if err != nil {
		_ = result.Done(r.Context()) // on failure the slot expires
		return nil, err
	}
	if pause := parseRetryAfter(response); pause > 0 {
		if err := t.Limiter.pauseWaiters(r.Context(), subject, pause); err != nil {
			t.Limiter.getCore().GetLogger().Warn("sluice: cannot pause requests after status 429", "limiter", t.Limiter.name, "error", err)
		}
	}
	if result.slots != nil && response.Body != nil && response.StatusCode != http.StatusSwitchingProtocols {
		response.Body = &slotBody{response.Body, result}
	} else {
		_ = result.Done(r.Context())
	}
	return response, nil
}

// CloseIdleConnections lets http.Client's method of that name reach Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.getBase()}).CloseIdleConnections()
}

func (t *Transport) waitForTurn(r *http.Request, subject string) (Result, error) {
	if t.Limiter == nil {
		return Result{}, fmt.Errorf("%w: the Transport has no Limiter", loader.ErrBadArgument)
	}
	cost := int64(1)
	if t.Cost != nil {
		cost = t.Cost(r)
	}
	if cost == 0 {
		return Result{}, nil
	}
	return t.Limiter.WaitN(r.Context(), subject, cost)
}

func (t *Transport) getBase() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

// parseRetryAfter returns how long a response of status 429 asks to wait, up to maxPause. A date counts from the
// response's Date, since the upstream's clock may differ from ours.
func parseRetryAfter(response *http.Response) time.Duration {
	if response.StatusCode != http.StatusTooManyRequests {
		return 0
	}
	value := response.Header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, maxPause.Seconds()) * float64(time.Second))
	}
	retryAt, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	sentAt, err := http.ParseTime(response.Header.Get("Date"))
	if err != nil {
		sentAt = time.Now()
	}
	return min(retryAt.Sub(sentAt), maxPause)
}

// A slotBody holds a request's InFlight slot until the response has been closed.
type slotBody struct {
	io.ReadCloser
	result Result
}

func (b *slotBody) Close() error {
	err := b.ReadCloser.Close()
	_ = b.result.Done(context.Background()) // on failure the slot expires
	return err
}
