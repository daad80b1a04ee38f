package waitroom

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/uploads"
	"github.com/sluice/sluice/loader"
)

// ErrSessionEnded is the context.Cause of a request that outlives its visitor's session, such as an event stream or a
// WebSocket. A request that has called Leave, or that may write and is not an event stream, first gets 30 seconds
// from its start.
var ErrSessionEnded = errors.New("sluice: the visitor's session has ended")

// minWriteDuration keeps the end of a session from interrupting a checkout.
const minWriteDuration = 30 * time.Second

// An admission is the context value of a request that Middleware has passed to its handler.
type admission struct {
	middleware *middleware
	credential credential // zero for a bypassed request
	startedAt  time.Time
	isWrite    atomic.Bool
}

type admissionKey struct{}

func (m *middleware) serveAdmitted(w http.ResponseWriter, r *http.Request, next http.Handler, c credential) {
	// The page's script loads the URL after its poll, so the handler would run twice.
	if isPoll(r) {
		m.writeView(w, r, c, View{State: Admitted.String(), Headline: "It is your turn"})
		return
	}
	a := &admission{middleware: m, credential: c, startedAt: m.getTime()}
	a.isWrite.Store(isForm(r) && !strings.Contains(r.Header.Get("Accept"), "text/event-stream"))
	ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), admissionKey{}, a))
	defer cancel(nil)
	defer a.scheduleCheck(ctx, cancel, c).Stop()
	serveWithContext(ctx, w, r, next)
}

// serveBypassed makes Leave work. It keeps the admission of an outer room.
func (m *middleware) serveBypassed(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if r.Context().Value(admissionKey{}) != nil {
		next.ServeHTTP(w, r)
		return
	}
	serveWithContext(context.WithValue(r.Context(), admissionKey{}, &admission{middleware: m}), w, r, next)
}

func serveWithContext(ctx context.Context, w http.ResponseWriter, r *http.Request, next http.Handler) {
	copied := r.WithContext(ctx)
	defer uploads.Remove(copied, r)
	next.ServeHTTP(w, copied)
}

// scheduleCheck rechecks a running request's pass whenever it is no longer fresh, and cancels ctx when its session ends.
func (a *admission) scheduleCheck(ctx context.Context, cancel context.CancelCauseFunc, c credential) clock.Timer {
	m := a.middleware
	source, now := m.client.GetClock(), m.getTime()
	freshFor := time.UnixMilli(c.IssuedMs).Add(passLifetime - maxClockSkew).Sub(now)
	return source.AfterFunc(min(max(freshFor, failureBackoff), time.UnixMilli(c.SessionEndMs).Sub(now)), func() {
		if ctx.Err() != nil {
			return
		}
		sentAt := source.Now()
		ticket, err := m.callRoom(ctx, "CHECK", c.visitor)
		remaining := a.startedAt.Add(minWriteDuration).Sub(source.Now())
		switch {
		case err == nil && ticket.State == Admitted:
			a.scheduleCheck(ctx, cancel, c.applyTicket(ticket, sentAt))
		case err != nil && m.revocations.isValidOffline(c, source.Now()):
			a.scheduleCheck(ctx, cancel, c)
		case a.isWrite.Load() && remaining > 0:
			source.AfterFunc(remaining, func() { cancel(ErrSessionEnded) })
		default:
			cancel(ErrSessionEnded)
		}
	})
}

// Visitor returns the name under which Middleware admitted this request, and when the session ends unless it is
// extended. The name is empty if the request bypassed the room or did not pass through one. It is not authentication:
// a cross-site request has it too.
func Visitor(r *http.Request) (name string, sessionEnd time.Time) {
	a, found := r.Context().Value(admissionKey{}).(*admission)
	if !found || a.credential.visitor == "" {
		return "", time.Time{}
	}
	return a.credential.visitor, time.UnixMilli(a.credential.SessionEndMs)
}

// Leave removes the session or queue position of the request's visitor, and revokes their pass. Call it before
// writing the response. Their next request joins the queue again, so redirect them to a page that bypasses the room.
//
// It also works on a route in Options.Bypass, which is where a route that only leaves belongs: there it is reached by
// waiters and by visitors whose session has ended.
func Leave(w http.ResponseWriter, r *http.Request) error {
	a, found := r.Context().Value(admissionKey{}).(*admission)
	if !found {
		return fmt.Errorf("%w: the request did not pass through a waiting room", loader.ErrBadArgument)
	}
	m, c := a.middleware, a.credential
	if c.visitor == "" {
		if c, found = m.identifyVisitor(r, m.getTime()); !found {
			return nil
		}
	}
	a.isWrite.Store(true)
	m.signer.writeCookie(w, r, c.applyTicket(Ticket{}, m.getTime()))
	ctx, cancel := context.WithTimeout(r.Context(), m.Timeout)
	defer cancel()
	return m.Leave(ctx, c.visitor)
}
