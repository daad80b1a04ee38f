package dedupe

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/lease"
	"github.com/sluice/sluice/observe"
)

// Claim is the exclusive right to do one piece of work. End it with Complete or Release.
type Claim struct {
	guard *Guard
	keys  [1]string
	token any // a string, converted once for all calls
	claimRequest

	lease   lease.Lease
	isEnded atomic.Bool
}

// claimRequest describes the work to claim.
type claimRequest struct {
	escapedID   string
	fingerprint string
	// rawFingerprint, if set, is also accepted in an existing record. Format version 1 did not normalize JSON.
	rawFingerprint string
	onLost         func(cause error)
}

// tryAcquire claims the work without waiting.
func (c *Claim) tryAcquire(ctx context.Context, sentAt time.Time) error {
	g := c.guard
	args := []any{"CLAIM", c.token, g.leaseArgument, "FINGERPRINT", nil}[:3]
	if c.fingerprint != "" {
		args = append(args[:4], c.fingerprint)
	}
	reply, err := g.callScript(ctx, g.ack, c.keys[:], args...)
	if err == nil && c.rawFingerprint != "" && reply.Text(field.ClaimState) == "mismatch" {
		reply, err = g.callScript(ctx, g.ack, c.keys[:], append(args[:4], c.rawFingerprint)...)
	}
	if err != nil {
		g.releaseUnconfirmed(ctx, c.keys[:], c.token, err)
		return err
	}
	switch state := reply.Text(field.ClaimState); state {
	case "claimed":
	case "running":
		return ErrInProgress
	case "mismatch":
		return ErrMismatch
	case "done", "oversize":
		return &DoneError{Result: []byte(reply.Text(field.ClaimResult)), TooLarge: state == "oversize"}
	default:
		return fmt.Errorf("%w: %s", core.ErrBadState, c.keys[0])
	}
	lease.PrepareRenewals(ctx, g.client)
	c.lease.Start(ctx, sentAt, lease.Config{
		Clock: g.client.GetClock(), Duration: g.leaseDuration, Renew: c.renewLease, ErrLost: ErrLost, OnLost: c.reportLoss,
	})
	// If the reply took longer than the lease, another attempt may own the work by now.
	return c.lease.Err()
}

func (c *Claim) renewLease(ctx context.Context) (held bool, err error) {
	g := c.guard
	ctx, cancel := context.WithTimeout(core.Detach(ctx), g.leaseDuration)
	defer cancel()
	reply, err := lease.CallRenewal(ctx, g.client, g.ack, scriptName, c.keys[:], "RENEW", c.token, g.leaseArgument)
	return err == nil && reply.Int(field.OwnershipOwned) == 1, err
}

func (c *Claim) reportLoss(cause error) {
	if c.onLost != nil {
		c.onLost(cause)
	}
	c.guard.client.EmitEvent(c.Context(), observe.Event{Kind: observe.LockLost, Family: scriptName, Name: c.guard.name, Err: cause})
}

// Context has the values of the context given to Guard.Claim, but not its deadline. It ends with the claim: if that
// is lost, before another attempt can start, and with a cause that wraps ErrLost.
func (c *Claim) Context() context.Context { return c.lease.Context() }

// markEnded stops the renewals, and reports whether this call ended the claim.
func (c *Claim) markEnded() bool {
	isFirst := c.isEnded.CompareAndSwap(false, true)
	if isFirst {
		_ = c.lease.Stop(context.Canceled) // after an expired lease, Redis decides who owns the work
	}
	return isFirst
}

// Complete records the work as done, with a result for its duplicates. It does so even if ctx has already ended or
// the client is closed.
//
// If another attempt has claimed the work, that attempt's record stays, and the error wraps ErrNotRecorded and
// ErrLost. If Redis does not reply, or ctx ends first, the error wraps ErrNotRecorded, and the guard retries in the
// background.
func (c *Claim) Complete(ctx context.Context, result []byte) error {
	if !c.markEnded() {
		return newArgumentError("the claim has been completed or released already")
	}
	return c.recordResult(ctx, result)
}

func (c *Claim) recordResult(ctx context.Context, result []byte) error {
	g := c.guard
	args := append(make([]any, 0, 7), "COMPLETE", c.token, g.retentionArgument)
	if c.fingerprint != "" {
		args = append(args, "FINGERPRINT", c.fingerprint)
	}
	if len(result) > MaxResult {
		args = append(args, "OVERSIZE")
	} else {
		args = append(args, "RESULT", string(result))
	}
	reply, err := g.callCleanup(ctx, g.ack, c.keys[:], args...)
	switch {
	case core.IsRetryable(err):
		// Without the record, a duplicate that arrives after the outage would repeat the work.
		go func() {
			if err := g.retryCleanup(ctx, g.leaseDuration+g.retention, g.ack, c.keys[:], args...); err != nil {
				g.logWarning("finished work could not be recorded, so a duplicate may run", err)
			}
		}()
	case err != nil:
	case reply.Int(field.OwnershipOwned) != 1:
		err = fmt.Errorf("%w: another attempt has claimed the work", ErrLost)
	case len(result) > MaxResult:
		return fmt.Errorf("%w: %d bytes, and the maximum is %d", ErrTooLarge, len(result), MaxResult)
	default:
		return nil
	}
	return fmt.Errorf("%w: %w", ErrNotRecorded, err)
}

// Release ends the claim without a record, so that the next attempt runs. It does so even if ctx has already ended
// or the client is closed. If Redis does not reply, or ctx ends first, it returns an error and the guard retries in
// the background. After Complete it does nothing, so it can be deferred.
func (c *Claim) Release(ctx context.Context) error {
	if !c.markEnded() {
		return nil
	}
	_, err := c.guard.callCleanup(ctx, core.Ack{}, c.keys[:], "RELEASE", c.token)
	if core.IsRetryable(err) {
		go c.guard.retryRelease(ctx, c.keys[:], c.token)
	}
	return err
}
