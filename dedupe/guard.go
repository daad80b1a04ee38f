// Package dedupe runs a piece of work once, however often it is asked for.
//
// Pick by where the duplicates come from:
//
//   - DoubleClick is middleware for people who send a form twice.
//   - Idempotency is middleware for programs that retry with an Idempotency-Key header.
//   - Guard.Do is for a queue that delivers a message again.
//   - Guard.Once and Guard.Every are for a job that is scheduled on every host.
package dedupe

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

// MaxResult is the maximum size in bytes of a stored result.
const MaxResult = 1 << 20

// The outcomes of this family's observe.Decision events, besides allowed, refused and failed.
const (
	OutcomeDone     = "done"
	OutcomeMismatch = "mismatch"
)

const (
	scriptName = "dedupe"

	// A waiting duplicate polls at an interval that doubles from the first value to the second.
	minPollInterval = 5 * time.Millisecond
	maxPollInterval = 100 * time.Millisecond

	warningInterval = time.Minute
)

// Guard distinguishes the first attempt at a piece of work from its duplicates, across all processes that use its name.
// It is safe for concurrent use.
type Guard struct {
	settings
	client    *core.Client
	name      string
	keyPrefix string
	// The lease and the retention in milliseconds, converted once for all calls.
	leaseArgument, retentionArgument any

	warnings rate.Sometimes
}

// New returns a guard that remembers finished work for 24 hours, unless an option says otherwise. It does no I/O.
func New(client *loader.Client, name string, options ...Option) (*Guard, error) {
	return newGuard(client, name, forGuard, options)
}

func newGuard(client *loader.Client, name string, constructor constructorSet, options []Option) (*Guard, error) {
	if client == nil {
		return nil, newArgumentError("the client is nil")
	}
	coreClient := (*core.Client)(client)
	if coreClient.IsRing() {
		return nil, newArgumentError("a Ring moves keys when a shard fails, so work could run twice: use a single server, Sentinel or Cluster")
	}
	if err := keyname.ValidatePart("name", name); err != nil {
		return nil, newArgumentError("%v", err)
	}
	settings, err := newSettings(constructor, options)
	if err != nil {
		return nil, err
	}
	return &Guard{
		settings: settings, client: coreClient, name: name, keyPrefix: Key(coreClient.GetPrefix(), name, ""),
		leaseArgument: settings.leaseDuration.Milliseconds(), retentionArgument: settings.retention.Milliseconds(),
		warnings: rate.Sometimes{Interval: warningInterval},
	}, nil
}

// Key returns the Redis key under which the guard of this name keeps the work with this id.
func Key(prefix, name, id string) string {
	return keyname.BuildKeyPrefix(prefix, scriptName, "", name) + ":" + keyname.EscapeSubject(id)
}

// Result is the outcome of Do.
type Result struct {
	// Value is what the work returned, now or the first time.
	Value []byte
	// Duplicate says that the work had been done before, and did not run now.
	Duplicate bool
}

// Do runs work unless the work with this id is running or done, and returns its value either way. If work fails
// or panics nothing is remembered, and the next attempt runs. Its context ends with ctx, or if the claim is lost.
//
// The payload, which may be nil, is the work's input: the same id with another payload is ErrMismatch. While
// another attempt runs the error is ErrInProgress. After ErrNotRecorded or ErrTooLarge the work has succeeded.
func (g *Guard) Do(ctx context.Context, id string, payload []byte, work func(context.Context) ([]byte, error)) (Result, error) {
	workCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	claim, err := g.claimID(ctx, id, payload, cancel)
	if done, ok := errors.AsType[*DoneError](err); ok {
		if done.TooLarge {
			return Result{Duplicate: true}, ErrTooLarge
		}
		return Result{Value: done.Result, Duplicate: true}, nil
	} else if err != nil {
		return Result{}, err
	}
	defer claim.Release(ctx) //nolint:errcheck // an unreleased claim expires

	value, err := work(workCtx)
	if err != nil {
		if lost := claim.lease.Err(); lost != nil && !errors.Is(err, lost) {
			err = fmt.Errorf("%w: %w", lost, err)
		}
		return Result{}, err
	}
	return Result{Value: value}, claim.Complete(ctx, value)
}

// Claim is Do in parts, for work that does not fit in one function. It returns a claim only if the caller is to do
// the work; for work that has been done the error is a *DoneError. The claim is renewed until Complete or Release.
func (g *Guard) Claim(ctx context.Context, id string, payload []byte) (*Claim, error) {
	return g.claimID(ctx, id, payload, nil)
}

func (g *Guard) claimID(ctx context.Context, id string, payload []byte, onLost func(error)) (*Claim, error) {
	if err := keyname.ValidatePart("id", id); err != nil {
		return nil, newArgumentError("%v", err)
	}
	if isTickID(id) {
		return nil, newArgumentError("the id %q is reserved: Once and Every use the ids \"every:\" + milliseconds", id)
	}
	request := claimRequest{escapedID: keyname.EscapeSubject(id), onLost: onLost}
	if len(payload) > 0 {
		sum := sha256.Sum256(payload)
		request.fingerprint = formatDigest(sum[:])
	}
	return g.acquireClaim(ctx, ctx, request)
}

// acquireClaim polls until the work is claimed or done, or maxWait has elapsed. Its calls run under ctx, and its
// sleeps under waitCtx.
func (g *Guard) acquireClaim(ctx, waitCtx context.Context, request claimRequest) (*Claim, error) {
	claim := &Claim{guard: g, keys: [1]string{g.keyPrefix + request.escapedID}, token: rand.Text(), claimRequest: request}
	clock := g.client.GetClock()
	startedAt := clock.Now()
	err := claim.tryAcquire(ctx, startedAt)
	for interval := minPollInterval; errors.Is(err, ErrInProgress); interval = min(2*interval, maxPollInterval) {
		remaining := g.maxWait - clock.Now().Sub(startedAt)
		if remaining <= 0 {
			break
		}
		// Several polls must fit into the retention, or the record could expire between two of them.
		if err = g.client.Sleep(waitCtx, min(interval, remaining, g.retention/4)); err == nil {
			err = claim.tryAcquire(ctx, clock.Now())
		}
		// A known duplicate stays one after a failure, so that FailOpen does not run it.
		if classifyOutcome(err) == observe.Failed {
			err = fmt.Errorf("%w: %w", ErrInProgress, err)
			break
		}
	}
	g.emitDecision(ctx, startedAt, err)
	if err != nil {
		return nil, err
	}
	return claim, nil
}

func (g *Guard) emitDecision(ctx context.Context, startedAt time.Time, err error) {
	if !g.client.HasObserver() {
		return
	}
	duration := g.client.GetClock().Now().Sub(startedAt)
	event := observe.Event{Kind: observe.Decision, Family: scriptName, Name: g.name, Outcome: classifyOutcome(err), Duration: duration}
	if event.Outcome == observe.Failed {
		event.Err = err
	}
	g.client.EmitEvent(ctx, event)
}

func classifyOutcome(err error) string {
	switch {
	case err == nil:
		return observe.Allowed
	case errors.Is(err, ErrInProgress):
		return observe.Refused
	case errors.Is(err, ErrDone):
		return OutcomeDone
	case errors.Is(err, ErrMismatch):
		return OutcomeMismatch
	}
	return observe.Failed
}

// logWarning logs at most once per warningInterval, since an outage affects every request.
func (g *Guard) logWarning(message string, err error) {
	g.warnings.Do(func() { g.client.GetLogger().Warn("sluice: "+message, "guard", g.name, "error", err) })
}

// formatDigest keeps 128 bits of a digest.
func formatDigest(sum []byte) string { return hex.EncodeToString(sum[:16]) }

func newArgumentError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", loader.ErrBadArgument, fmt.Sprintf(format, args...))
}
