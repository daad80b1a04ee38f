package envoy

import (
	"math"
	"strconv"
	"time"

	corepb "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sluice/sluice/ratelimit"
)

type descriptorStatus = rlspb.RateLimitResponse_DescriptorStatus

// HeaderNames names the headers that describe the most constrained descriptor of a request.
type HeaderNames struct{ Limit, Remaining, Reset string }

func (s *Server) buildResponse(checks []check) *rlspb.RateLimitResponse {
	response := &rlspb.RateLimitResponse{OverallCode: rlspb.RateLimitResponse_OK, Statuses: make([]*descriptorStatus, len(checks))}
	if isRefused(checks) && !s.options.ShadowMode {
		response.OverallCode = rlspb.RateLimitResponse_OVER_LIMIT
	}
	// One allocation holds the messages of all descriptors.
	messages := make([]struct {
		status     descriptorStatus
		untilReset durationpb.Duration
	}, len(checks))
	var mostConstrained *descriptorStatus
	for i := range checks {
		c, status := &checks[i], &messages[i].status
		response.Statuses[i], status.Code = status, rlspb.RateLimitResponse_OK
		if !c.isLimited() {
			if c.limit != nil {
				status.LimitRemaining = math.MaxUint32
			}
			continue
		}
		status.CurrentLimit, status.DurationUntilReset = c.limit.description, &messages[i].untilReset
		status.DurationUntilReset.Seconds = int64((s.computeTimeUntilReset(c) + time.Second - 1) / time.Second)
		if c.result.Allowed {
			status.LimitRemaining = clampToUint32(c.result.Remaining)
		} else if c.isOverLimit() {
			status.Code = rlspb.RateLimitResponse_OVER_LIMIT
		}
		if mostConstrained == nil || status.LimitRemaining < mostConstrained.LimitRemaining || c.isOverLimit() && !c.limit.isQuota {
			mostConstrained = status
		}
	}
	response.ResponseHeadersToAdd = s.options.ResponseHeaders.buildHeaders(mostConstrained)
	response.RequestHeadersToAdd = s.options.RequestHeaders.buildHeaders(mostConstrained)
	return response
}

func (s *Server) computeTimeUntilReset(c *check) time.Duration {
	switch result := &c.result; {
	case c.limit.isAligned && result.ResetAfter == 0: // nothing is counted, so Redis reports no window
		return s.computeWindowRemainder(c.limit.description, time.Now())
	case !c.limit.isAligned && !result.Allowed && result.RetryAfter != ratelimit.Forever:
		return result.RetryAfter
	default:
		return result.ResetAfter
	}
}

func (names *HeaderNames) buildHeaders(status *descriptorStatus) []*corepb.HeaderValue {
	if names == nil || status == nil {
		return nil
	}
	return []*corepb.HeaderValue{
		{Key: names.Limit, Value: strconv.FormatUint(uint64(status.CurrentLimit.RequestsPerUnit), 10)},
		{Key: names.Remaining, Value: strconv.FormatUint(uint64(status.LimitRemaining), 10)},
		{Key: names.Reset, Value: strconv.FormatInt(status.DurationUntilReset.Seconds, 10)},
	}
}
