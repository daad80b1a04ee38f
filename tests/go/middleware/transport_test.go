package middleware_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func TestTransportPacesAFleet(t *testing.T) {
	t.Parallel()
	server, api := testredis.Start(t), httptest.NewServer(emptyHandler)
	defer api.Close()
	var fleet []*http.Client
	for range 3 {
		limiter := newLimiter(t, server.Client(), "api", ratelimit.LeakyBucket(50, time.Second, ratelimit.Queue(5)))
		fleet = append(fleet, &http.Client{Transport: &ratelimit.Transport{Limiter: limiter, Base: api.Client().Transport}})
	}
	started := time.Now()
	counts := countStatuses(21, func(i int) int {
		reply, err := fleet[i%3].Get(api.URL)
		if err != nil {
			t.Error(err)
			return 0
		}
		defer reply.Body.Close()
		return reply.StatusCode
	})
	if took := time.Since(started); counts[200] != 21 || took < 398*time.Millisecond {
		t.Errorf("statuses %v after %v, expected 21 that are 20 ms apart", counts, took)
	}
}

type watchedBody struct {
	io.Reader
	closed atomic.Bool
}

func (b *watchedBody) Close() error {
	b.closed.Store(true)
	return nil
}

func TestTransportSendsNothingWithoutATurn(t *testing.T) {
	t.Parallel()
	var received atomic.Int64
	api := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { received.Add(1) }))
	defer api.Close()
	client := testredis.Start(t).Client()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	post := func(transport ratelimit.Transport, expected error) {
		t.Helper()
		body := &watchedBody{Reader: strings.NewReader("order")}
		r, _ := http.NewRequestWithContext(ctx, http.MethodPost, api.URL, body)
		transport.Base = api.Client().Transport
		reply, err := transport.RoundTrip(r)
		if err == nil {
			reply.Body.Close()
		}
		if !errors.Is(err, expected) || err != nil && !body.closed.Load() {
			t.Errorf("error %v, expected %v; body closed: %v", err, expected, body.closed.Load())
		}
	}
	costing := func(units int64) func(*http.Request) int64 { return func(*http.Request) int64 { return units } }
	limiter := newLimiter(t, client, "api", perHour(1))
	post(ratelimit.Transport{Limiter: limiter}, nil)
	post(ratelimit.Transport{Limiter: limiter}, ratelimit.ErrWaitTooLong)
	post(ratelimit.Transport{Limiter: limiter, Cost: costing(0)}, nil)
	post(ratelimit.Transport{Limiter: limiter, Cost: costing(2)}, ratelimit.ErrExceedsCapacity)
	post(ratelimit.Transport{Limiter: limiter, Subject: func(*http.Request) string { return "other account" }}, nil)
	post(ratelimit.Transport{}, loader.ErrBadArgument)
	_ = client.Close()
	post(ratelimit.Transport{Limiter: limiter}, loader.ErrClosed)
	if received.Load() != 3 {
		t.Errorf("the API received %d requests, expected 3", received.Load())
	}
}
