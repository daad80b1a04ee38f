package envoy

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
)

// ServeHTTP is ShouldRateLimit with the messages in JSON. The status is 200 for OK and 429 for OVER_LIMIT.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request rlspb.RateLimitRequest
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, MaxRequestBytes))
	if err == nil {
		err = protojson.Unmarshal(body, &request)
	}
	if err != nil {
		s.requestCounts[requestInvalid].Add(1)
		if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
			http.Error(w, fmt.Sprintf("the body exceeds %d bytes", MaxRequestBytes), http.StatusRequestEntityTooLarge)
		} else {
			http.Error(w, "the body is not a RateLimitRequest in JSON: "+err.Error(), http.StatusBadRequest)
		}
		return
	}
	response, err := s.ShouldRateLimit(r.Context(), &request)
	if err == nil {
		body, err = protojson.Marshal(response)
	}
	switch failure := status.Convert(err); {
	case failure.Code() == codes.InvalidArgument:
		http.Error(w, failure.Message(), http.StatusBadRequest)
	case err != nil:
		http.Error(w, failure.Message(), http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "application/json")
		if response.OverallCode == rlspb.RateLimitResponse_OVER_LIMIT {
			w.WriteHeader(http.StatusTooManyRequests)
		}
		_, _ = w.Write(body)
	}
}
