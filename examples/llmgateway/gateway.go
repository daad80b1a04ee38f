package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

const (
	maxBodySize = 1 << 20
	// The simulated model stops after this many tokens, or at max_tokens.
	answerLength = 50
	redisTimeout = time.Second
)

type completionRequest struct {
	Prompt       string `json:"prompt"`
	MaxTokens    int64  `json:"max_tokens"`
	organisation string
	promptTokens int64
}

type requestKey struct{}

func getRequest(r *http.Request) *completionRequest {
	return r.Context().Value(requestKey{}).(*completionRequest)
}

// newGateway returns the API. generateToken stands for the model's work on one token.
func newGateway(client *loader.Client, generateToken func()) (http.Handler, error) {
	var setupErr error
	newLimiter := func(name string, rule ratelimit.Rule) *ratelimit.Limiter {
		limiter, err := ratelimit.New(client, name, rule, ratelimit.StoredPolicy())
		if err == nil {
			err = limiter.SyncPolicy(context.Background())
		}
		setupErr = errors.Join(setupErr, err)
		return limiter
	}
	requests := newLimiter("requests", ratelimit.TokenBucket(60, time.Minute))
	tokens := newLimiter("tokens", ratelimit.TokenBucket(10_000, time.Minute))
	concurrent := newLimiter("concurrent", ratelimit.InFlight(2))
	quota := newLimiter("quota", ratelimit.Monthly(1_000_000, time.UTC))
	if setupErr != nil {
		return nil, setupErr
	}

	estimate := ratelimit.EstimateBy(func(r *http.Request) int64 { return getRequest(r).promptTokens + getRequest(r).MaxTokens })
	limit, err := ratelimit.NewMiddleware(requests,
		ratelimit.ByFunc(func(r *http.Request) string { return getRequest(r).organisation }),
		ratelimit.Also(tokens, estimate), ratelimit.Also(concurrent), ratelimit.Also(quota, estimate),
		ratelimit.FailClosed(), ratelimit.Budget(redisTimeout))
	if err != nil {
		return nil, err
	}

	streamCompletion := func(w http.ResponseWriter, r *http.Request) {
		request, generated := getRequest(r), int64(0)
		w.Header().Set("Content-Type", "text/event-stream")
		for generated < min(request.MaxTokens, answerLength) && r.Context().Err() == nil {
			generateToken()
			generated++
			fmt.Fprintf(w, "data: {\"token\": \"word%d\"}\n\n", generated)
			_ = http.NewResponseController(w).Flush() // a client that has left ends the context
		}
		ratelimit.ReportCost(r.Context(), tokens, request.promptTokens+generated)
		ratelimit.ReportCost(r.Context(), quota, request.promptTokens+generated)
		fmt.Fprintf(w, "data: {\"total_tokens\": %d}\n\n", request.promptTokens+generated)
	}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/completions", parseRequest(limit(http.HandlerFunc(streamCompletion))))
	return mux, nil
}

// parseRequest takes the API key for the organisation's name. A real gateway looks the key up, and refuses an unknown one.
func parseRequest(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		organisation, hasKey := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		if !hasKey {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "send Authorization: Bearer ORGANISATION", http.StatusUnauthorized)
			return
		}
		request := &completionRequest{MaxTokens: 256, organisation: organisation}
		err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBodySize)).Decode(request)
		if err != nil || request.MaxTokens < 1 || request.MaxTokens > 100_000 {
			http.Error(w, "the body must be JSON with a prompt, and max_tokens from 1 to 100000", http.StatusBadRequest)
			return
		}
		request.promptTokens = int64(len(strings.Fields(request.Prompt)))
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), requestKey{}, request)))
	})
}
