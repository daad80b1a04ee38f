// Package envoy implements Envoy's rate limit service, with the config format and responses of envoyproxy/ratelimit.
//
// A request is matched against the config (match.go), charged (charge.go) and answered (response.go).
package envoy

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

const (
	// MaxRequestBytes is the size limit of a gRPC message and of a JSON body.
	MaxRequestBytes = 1 << 20
	// MaxDescriptors is the most descriptors in one request.
	MaxDescriptors = 1024

	// defaultTimeout applies to a request that has no deadline.
	defaultTimeout = 5 * time.Second
	// maxHits is the highest cost that a script accepts. It exceeds every requests_per_unit.
	maxHits = 1_000_000_000_000
)

// Options are the settings that envoyproxy/ratelimit takes from its environment.
type Options struct {
	ShadowMode     bool
	QuotaMode      bool
	MergeDomains   bool
	CalendarMonths bool
	Charging       ChargingMode
	// ResponseHeaders and RequestHeaders are added for Envoy's client and upstream. Nil adds none.
	ResponseHeaders, RequestHeaders *HeaderNames
}

// Server is the gRPC service, the handler of /json and the Prometheus collector of their counters.
type Server struct {
	client  *loader.Client
	logger  *slog.Logger
	options Options
	config  atomic.Pointer[Config]

	requestCounts [requestOutcomeCount]atomic.Uint64
	errorLogRate  rate.Sometimes
}

// NewServer returns a server that answers UNAVAILABLE until SetConfig is called.
func NewServer(client *loader.Client, logger *slog.Logger, options Options) *Server {
	return &Server{client: client, logger: logger, options: options, errorLogRate: rate.Sometimes{Interval: 10 * time.Second}}
}

// SetConfig applies config to the requests that start after it.
func (s *Server) SetConfig(config *Config) {
	for _, warning := range config.Warnings {
		s.logger.Warn(warning)
	}
	s.config.Store(config)
}

// GetConfig returns the config in effect, or nil.
func (s *Server) GetConfig() *Config { return s.config.Load() }

// ShouldRateLimit implements rlspb.RateLimitServiceServer. It never decides without Redis: a failure is an error,
// so that Envoy's failure_mode_deny applies.
func (s *Server) ShouldRateLimit(ctx context.Context, request *rlspb.RateLimitRequest) (*rlspb.RateLimitResponse, error) {
	checks, err := s.matchRequest(request)
	if err != nil {
		s.requestCounts[requestInvalid].Add(1)
		return nil, err
	}
	if _, hasDeadline := ctx.Deadline(); !hasDeadline {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
		defer cancel()
	}
	if err := s.chargeChecks(ctx, checks); err != nil {
		s.requestCounts[requestFailed].Add(1)
		return nil, s.convertChargeError(request.Domain, err)
	}
	s.countRequest(request, checks)
	return s.buildResponse(checks), nil
}

func (s *Server) convertChargeError(domain string, err error) error {
	if errors.Is(err, context.Canceled) {
		return status.FromContextError(err).Err()
	}
	s.errorLogRate.Do(func() { s.logger.Error("a rate limit request failed", "domain", domain, "error", err) })
	if errors.Is(err, context.DeadlineExceeded) {
		return status.Error(codes.DeadlineExceeded, "Redis did not answer before the deadline")
	}
	return status.Errorf(codes.Unavailable, "Redis did not decide the request: %v", err)
}

// matchRequest returns one check for each descriptor.
func (s *Server) matchRequest(request *rlspb.RateLimitRequest) ([]check, error) {
	config := s.config.Load()
	switch count := len(request.Descriptors); {
	case request.Domain == "":
		return nil, status.Error(codes.InvalidArgument, "domain is empty")
	case count == 0 || count > MaxDescriptors:
		return nil, status.Errorf(codes.InvalidArgument, "a request needs 1 to %d descriptors, not %d", MaxDescriptors, count)
	case config == nil:
		return nil, status.Error(codes.Unavailable, "no config has been received from the xDS server")
	}
	checks := make([]check, len(request.Descriptors))
	domain := config.domains[request.Domain]
	if domain == nil {
		return checks, nil
	}
	var replacedNames []string
	for i, descriptor := range request.Descriptors {
		matched, err := s.findLimit(domain, descriptor)
		if err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "descriptors[%d]: %v", i, err)
		}
		if matched == nil {
			continue
		}
		replacedNames = append(replacedNames, matched.replaces...)
		checks[i] = check{limit: matched, hits: int64(max(1, request.HitsAddend))}
		if descriptor.HitsAddend != nil {
			checks[i].hits = int64(min(descriptor.HitsAddend.Value, maxHits))
		}
		if checks[i].isLimited() {
			checks[i].subject = matched.buildSubject(descriptor.Entries)
			checks[i].isUnconditional = s.options.Charging.isUnconditional(descriptor)
		}
	}
	for i := range checks {
		if checks[i].isLimited() && slices.Contains(replacedNames, checks[i].limit.name) {
			checks[i] = check{}
		}
	}
	return checks, nil
}

// findLimit returns the descriptor's own limit override if it has one, and otherwise the config's limit or nil.
func (s *Server) findLimit(domain *domain, descriptor *descriptorpb.RateLimitDescriptor) (*limit, error) {
	if descriptor.GetIsNegativeHits() {
		return nil, errors.New("is_negative_hits is not supported")
	}
	override := descriptor.GetLimit()
	if override == nil {
		return domain.root.findLimit(descriptor.GetEntries()), nil
	}
	description := &limitDescription{
		RequestsPerUnit: override.RequestsPerUnit, Unit: timeUnit(override.Unit), UnitMultiplier: override.UnitMultiplier,
	}
	rule, err := s.buildAlignedRule(description)
	if err != nil {
		return nil, err
	}
	return &limit{
		limiter: domain.limiter.WithRule(rule), description: description, counters: domain.overrideCounters,
		isAligned: true, isQuota: s.options.QuotaMode,
	}, nil
}

// check is the state of one descriptor during a request.
type check struct {
	limit   *limit // nil if no limit matches
	subject string
	hits    int64
	// isUnconditional means that the hits count even if another descriptor refuses the request.
	isUnconditional bool
	result          ratelimit.Result
	// isCharged means that the hits were within the limit and were taken, so that result is refundable.
	isCharged bool
}

func (c *check) isLimited() bool { return c.limit != nil && c.limit.description != nil }

// isOverLimit reports whether the response for this descriptor is OVER_LIMIT.
func (c *check) isOverLimit() bool { return c.isLimited() && !c.result.Allowed && !c.limit.isShadow }

// isRefused reports whether any ordinary descriptor is over its limit, or every descriptor in quota mode is.
func isRefused(checks []check) bool {
	hasQuota, hasQuotaLeft := false, false
	for i := range checks {
		if c := &checks[i]; c.isLimited() && c.limit.isQuota {
			hasQuota, hasQuotaLeft = true, hasQuotaLeft || !c.isOverLimit()
		} else if c.isOverLimit() {
			return true
		}
	}
	return hasQuota && !hasQuotaLeft
}
