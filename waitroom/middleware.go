package waitroom

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

const (
	// For this long after a failed CHECK, a request with a pass does not wait for Redis.
	failureBackoff = time.Second
	logInterval    = 10 * time.Second
)

var errRecentFailure = fmt.Errorf("sluice: Redis failed within the last %v", failureBackoff)

type middleware struct {
	Options
	*Room
	signer        signer
	passArguments []any
	// hasSeenGet is false while only form routes are known to be behind this middleware.
	hasSeenGet atomic.Bool
	// Unix milliseconds.
	lastFailureMs, lastLogMs atomic.Int64
}

// Middleware returns a wrapper that passes only admitted visitors to its handler. Everyone else gets the waiting
// page, or JSON if they do not accept HTML, at the URL that they requested: with status 429 while they wait, and 503
// if the queue is full, the room is closed or Redis is unreachable.
//
// An admitted visitor's cookie is a pass, which is checked with Redis about every four seconds. While Redis is
// down, a pass works until its session ends, and nobody new is admitted. The context of a request that outlives its
// session ends with the cause ErrSessionEnded.
//
// It subscribes to the room's channel in the background, until the client is closed.
func Middleware(room *Room, options Options) (func(http.Handler) http.Handler, error) {
	if room == nil {
		return nil, fmt.Errorf("%w: the room is nil", loader.ErrBadArgument)
	}
	if err := options.validate(); err != nil {
		return nil, err
	}
	options.Title = cmp.Or(options.Title, room.name)
	options.Timeout = cmp.Or(options.Timeout, time.Second)
	options.HomePath = cmp.Or(options.HomePath, "/")
	m := &middleware{
		Options:       options,
		Room:          room,
		signer:        newSigner(room.keys[settingsKeyIndex], options.CookieDomain, options.Secrets),
		passArguments: append(slices.Clip(room.arguments), "PASS", passLifetime.Milliseconds()),
	}
	room.revocations.subscribe(room.client, room.keys[lineKeyIndex], room.config.getSession())
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serveRequest(w, r, next) })
	}, nil
}

func (m *middleware) getTime() time.Time { return m.client.GetClock().Now() }

func (m *middleware) serveRequest(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if m.Bypass != nil && m.Bypass(r) {
		m.serveBypassed(w, r, next)
		return
	}
	if r.Method == http.MethodGet && !m.hasSeenGet.Load() {
		m.hasSeenGet.Store(true)
	}
	now := m.getTime()
	c, isKnown := m.identifyVisitor(r, now)
	switch {
	case !isKnown:
		m.issueCookie(w, r, credential{claims{IssuedMs: now.UnixMilli()}, rand.Text()})
	case isProbe(r):
		redirectProbe(w, r, false)
	case c.isFresh(now) && m.revocations.isActive(c, now):
		m.serveAdmitted(w, r, next, c)
	case now.Sub(time.UnixMilli(m.lastFailureMs.Load())).Abs() < failureBackoff && m.revocations.isValidOffline(c, now):
		m.serveOffline(w, r, next, c, errRecentFailure)
	default:
		m.serveFromRedis(w, r, next, c)
	}
}

// identifyVisitor returns false if the request has neither a valid cookie nor an account.
func (m *middleware) identifyVisitor(r *http.Request, now time.Time) (credential, bool) {
	c, hasCookie := m.signer.readCookie(r, now)
	if m.Identify == nil || hasCookie && !c.IsAccount && c.Stage != stageNew {
		return c, hasCookie
	}
	account := m.Identify(r)
	if len(account) > keyname.MaxLength {
		account = fmt.Sprintf("%x", sha256.Sum256([]byte(account)))
	}
	switch {
	case account == "":
		// A cross-site POST carries the pass, but not a SameSite cookie that Identify reads.
		return c, hasCookie && (!c.IsAccount || c.Stage == stageAdmitted && isCrossSiteForm(r))
	case hasCookie && c.visitor == account:
		return c, true
	}
	return credential{claims{IsAccount: true}, account}, true
}

// serveFromRedis gets the visitor's state from Redis, and adds them to the queue if they are absent.
func (m *middleware) serveFromRedis(w http.ResponseWriter, r *http.Request, next http.Handler, c credential) {
	var ticket Ticket
	var err error
	var rejoinReason string
	sentAt := m.getTime()
	// An account may have joined on another device, and a response with a newer cookie may have been lost.
	if c.Stage != stageNew || m.BeforeJoin != nil {
		ticket, err = m.callRoom(r.Context(), "CHECK", c.visitor)
	}
	if err == nil && ticket.State != Admitted && m.revocations.isActive(c, sentAt) {
		m.revocations.revokeVisitor(c.visitor)
	}
	if err == nil && ticket.State == Absent {
		if m.BeforeJoin != nil && !m.runBeforeJoin(w, r, c) {
			return
		}
		rejoinReason, c.FirstPosition, sentAt = getRejoinReason(c, ticket), 0, m.getTime()
		ticket, err = m.callRoom(r.Context(), "JOIN", c.visitor)
	}
	if err != nil {
		m.logFailure(err)
		m.serveOffline(w, r, next, c, err)
		return
	}
	c = c.applyTicket(ticket, sentAt)
	m.signer.writeCookie(w, r, c)
	if ticket.State == Admitted {
		m.revocations.restoreVisitor(c.visitor)
		m.serveAdmitted(w, r, next, c)
		return
	}
	m.writeView(w, r, c, buildTicketView(ticket, c, m.signer.persistNotice(w, r, rejoinReason, sentAt)))
}

func (m *middleware) runBeforeJoin(w http.ResponseWriter, r *http.Request, c credential) bool {
	// The page's script could not display the hook's response, so it is told to reload the page.
	if isPoll(r) {
		m.writeView(w, r, c, View{State: stateNew, Headline: "One moment"})
		return false
	}
	return m.BeforeJoin(w, r)
}

// callRoom ignores the cancellation of ctx: a client that disconnects must not look like an outage.
func (m *middleware) callRoom(ctx context.Context, operation, visitor string) (Ticket, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), m.Timeout)
	defer cancel()
	ticket, err := m.pollVisitor(ctx, operation, visitor, m.passArguments)
	// Over maxmemory every JOIN fails, and passes can still be checked.
	if err != nil && operation == "CHECK" {
		m.lastFailureMs.Store(m.getTime().UnixMilli())
	}
	return ticket, err
}

func (m *middleware) logFailure(err error) {
	nowMs := m.getTime().UnixMilli()
	if lastMs := m.lastLogMs.Load(); nowMs-lastMs >= logInterval.Milliseconds() && m.lastLogMs.CompareAndSwap(lastMs, nowMs) {
		m.client.GetLogger().Warn("sluice: the waiting room is deciding without Redis", "room", m.name, "error", err)
	}
}

// serveOffline decides a request without Redis.
func (m *middleware) serveOffline(w http.ResponseWriter, r *http.Request, next http.Handler, c credential, cause error) {
	event := observe.Event{Kind: observe.Fallback, Family: "room", Name: m.name, Outcome: observe.Refused, Err: cause}
	if m.revocations.isValidOffline(c, m.getTime()) {
		event.Outcome = observe.Allowed
		m.client.EmitEvent(r.Context(), event)
		m.serveAdmitted(w, r, next, c)
		return
	}
	m.client.EmitEvent(r.Context(), event)
	m.writeView(w, r, c, buildUnavailableView(c))
}
