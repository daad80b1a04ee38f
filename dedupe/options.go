package dedupe

import (
	"net/http"
	"time"

	"github.com/sluice/sluice/internal/calendar"
	"github.com/sluice/sluice/loader"
)

// The script takes whole milliseconds, up to this.
const maxDuration = 366 * 24 * time.Hour

type settings struct {
	leaseDuration, retention, maxWait, timeout, offset time.Duration
	zone                                               *time.Location
	ack                                                loader.Ack

	// Of middleware.
	maxBody, maxResponse int
	grace                time.Duration
	failOpen, requireKey bool
	keyFrom              func(*http.Request) string
	retryable            func(status int, header http.Header) bool
	refuse               func(http.ResponseWriter, *http.Request, Refusal)
}

// constructorSet is a bit set of the functions that accept an Option.
type constructorSet uint8

const (
	forGuard constructorSet = 1 << iota
	forDoubleClick
	forIdempotency

	forMiddleware = forDoubleClick | forIdempotency
	forAll        = forGuard | forMiddleware
)

// Option configures New, DoubleClick or Idempotency. One that does not apply there is an error.
type Option struct {
	name         string
	constructors constructorSet
	isValid      bool
	requirement  string // for the error message if isValid is false
	apply        func(*settings)
}

func newSettings(constructor constructorSet, options []Option) (settings, error) {
	s := settings{
		leaseDuration: 30 * time.Second, retention: 24 * time.Hour, timeout: 2 * time.Second,
		maxBody: 1 << 20, maxResponse: 256 << 10, grace: 2 * time.Minute, retryable: isRetryableResponse, refuse: writeProblem,
	}
	if constructor == forDoubleClick {
		s.retention, s.retryable = time.Second, isFailure
	}
	for _, option := range options {
		if option.constructors&constructor == 0 {
			names := map[constructorSet]string{forGuard: "New", forDoubleClick: "DoubleClick", forIdempotency: "Idempotency"}
			return s, newArgumentError("the option %s does not apply to %s", option.name, names[constructor])
		}
		if !option.isValid {
			return s, newArgumentError("the option %s needs %s", option.name, option.requirement)
		}
		option.apply(&s)
	}
	return s, nil
}

func newDurationOption(name string, constructors constructorSet, d, minDuration time.Duration, apply func(*settings)) Option {
	return Option{name, constructors, d >= minDuration && d <= maxDuration, "a duration from " + minDuration.String() + " to 366 days, not " + d.String(), apply}
}

// Lease is how long the claim of a process that crashed delays the next attempt. A live process renews its
// claims, so this need not cover the work. The default is 30 s.
func Lease(d time.Duration) Option {
	return newDurationOption("Lease", forAll, d, 10*time.Millisecond, func(s *settings) { s.leaseDuration = d })
}

// Remember is how long after its end a piece of work counts as done. The default is 24 hours, and for
// DoubleClick one second.
func Remember(d time.Duration) Option {
	return newDurationOption("Remember", forAll, d, time.Millisecond, func(s *settings) { s.retention = d })
}

// Wait makes a duplicate wait up to d for the attempt that is running. It then gets that one's result, or runs if
// that one failed. Once waits up to d for the next tick. By default nothing waits.
func Wait(d time.Duration) Option {
	return newDurationOption("Wait", forAll, d, 0, func(s *settings) { s.maxWait = d })
}

// Timeout is how long Redis has to answer one call. The default is 2 s.
func Timeout(d time.Duration) Option {
	return newDurationOption("Timeout", forAll, d, time.Millisecond, func(s *settings) { s.timeout = d })
}

// Replicas makes a claim or record count only once n replicas have it, so that a failover to one of them keeps it.
// The timeout must be below the go-redis client's read timeout.
func Replicas(n int, timeout time.Duration) Option {
	return Option{"Replicas", forAll, n > 0 && timeout >= time.Millisecond, "at least 1 replica and 1ms", func(s *settings) {
		s.ack = loader.Ack{Replicas: n, Timeout: timeout}
	}}
}

// Offset starts the ticks of Once and Every later by d: daily ones, say, at 03:00 UTC instead of midnight.
func Offset(d time.Duration) Option {
	return newDurationOption("Offset", forGuard, d, 0, func(s *settings) { s.offset = d })
}

// Zone makes the ticks of Once and Every follow the wall clock of zone: a tick of 24 hours is a calendar day there,
// also when daylight saving makes it 23 or 25 hours long. The zone must be time.UTC or a named one, not time.Local.
func Zone(zone *time.Location) Option {
	const requirement = "time.UTC or a named zone, the same on every host"
	return Option{"Zone", forGuard, calendar.CheckZone(zone) == nil, requirement, func(s *settings) { s.zone = zone }}
}

// MaxBody is the maximum size of the body of a guarded request, which middleware holds in memory. A larger one gets
// 413. The default is 1 MiB.
func MaxBody(bytes int) Option {
	return Option{"MaxBody", forMiddleware, bytes > 0, "at least 1 byte", func(s *settings) { s.maxBody = bytes }}
}

// MaxResponse is the maximum size, headers included, of a response that middleware keeps. A larger one is sent, and
// its duplicates get 410. The default is 256 KiB, and the maximum is MaxResult.
func MaxResponse(bytes int) Option {
	return Option{"MaxResponse", forMiddleware, bytes > 0 && bytes <= MaxResult, "1 byte to 1 MiB", func(s *settings) { s.maxResponse = bytes }}
}

// Grace is how long a handler's context lasts after its client has disconnected, so that the work can finish for the
// retry that is about to come. The default is 2 minutes.
func Grace(d time.Duration) Option {
	return newDurationOption("Grace", forMiddleware, d, 0, func(s *settings) { s.grace = d })
}

// Retryable says which responses mean that nothing was done, so that the same request may run again. For
// DoubleClick the default is any status from 400. For Idempotency it is 401, 429, and any status from 400 that
// comes with Retry-After.
func Retryable(retryable func(status int, header http.Header) bool) Option {
	return Option{"Retryable", forMiddleware, retryable != nil, "a function", func(s *settings) { s.retryable = retryable }}
}

// OnRefusal replaces the problem+json reply of middleware. Retry-After is already set where it applies.
func OnRefusal(reply func(http.ResponseWriter, *http.Request, Refusal)) Option {
	return Option{"OnRefusal", forMiddleware, reply != nil, "a function", func(s *settings) { s.refuse = reply }}
}

// FailOpen lets DoubleClick run handlers unguarded while Redis fails. By default their requests get 503.
func FailOpen() Option {
	return Option{"FailOpen", forDoubleClick, true, "", func(s *settings) { s.failOpen = true }}
}

// RequireKey makes Idempotency answer 400 to an unsafe request that has no key. By default it runs unguarded.
func RequireKey() Option {
	return Option{"RequireKey", forIdempotency, true, "", func(s *settings) { s.requireKey = true }}
}

// KeyFrom tells Idempotency where to find the key of a request that has no Idempotency-Key header: in a form's
// hidden field, say, or a webhook's delivery id. Empty means none. The function may read the body, up to MaxBody, and
// the handler still gets all of it.
func KeyFrom(key func(*http.Request) string) Option {
	return Option{"KeyFrom", forIdempotency, key != nil, "a function", func(s *settings) { s.keyFrom = key }}
}
