package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func TestGatewayLimitsConcurrencyAndSettlesRealCosts(t *testing.T) {
	client := testredis.Start(t).Client()
	started, mayFinish := make(chan struct{}, 100), make(chan struct{})
	gateway, err := newGateway(client, func() {
		started <- struct{}{}
		<-mayFinish
	})
	if err != nil {
		t.Fatal(err)
	}
	postCompletion := func(organisation string) int {
		request := httptest.NewRequest(http.MethodPost, "/v1/completions", strings.NewReader(`{"prompt": "hello there", "max_tokens": 4000}`))
		request.Header.Set("Authorization", "Bearer "+organisation)
		response := httptest.NewRecorder()
		gateway.ServeHTTP(response, request)
		return response.Code
	}

	var streams sync.WaitGroup
	for range 2 {
		streams.Go(func() {
			if status := postCompletion("acme"); status != http.StatusOK {
				t.Errorf("got status %d, expected 200", status)
			}
		})
		<-started
	}
	if status := postCompletion("acme"); status != http.StatusTooManyRequests {
		t.Errorf("a third concurrent request got status %d", status)
	}
	close(mayFinish)
	streams.Wait()

	for name, expected := range map[string]struct {
		rule ratelimit.Rule
		used int64
	}{"quota": {ratelimit.Monthly(1_000_000, time.UTC), 2 * (2 + answerLength)}, "concurrent": {ratelimit.InFlight(2), 0}} {
		limiter, _ := ratelimit.New(client, name, expected.rule)
		if result, err := limiter.Peek(t.Context(), "acme"); err != nil || result.Used != expected.used {
			t.Errorf("%s: %d units are used, expected %d (%v)", name, result.Used, expected.used, err)
		}
	}
}
