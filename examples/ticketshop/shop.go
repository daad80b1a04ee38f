package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// The shop's own data. A real one would keep it in its database.
const (
	secretKey        = "ticketshop:secret"
	accountsKey      = "ticketshop:accounts"
	sessionKeyPrefix = "ticketshop:session:"
	ordersKey        = "ticketshop:orders"
	paymentsKey      = "ticketshop:order-states"
)

type config struct {
	capacity       int
	claimWindow    time.Duration
	proxy          string
	passwordRounds int
}

// A shop is one instance. It holds no state of its own.
type shop struct {
	http.Handler
	config
	store    redis.UniversalClient
	payments paymentProvider
	sluice   *loader.Client
}

func openShop(ctx context.Context, rdb redis.UniversalClient, settings config) (*shop, error) {
	s := &shop{config: settings, store: rdb, payments: paymentProvider{rdb}, sluice: loader.New(rdb, loader.Prefix("ticketshop"))}
	waitingRoom, err := s.newRoomMiddleware(ctx)
	if err != nil {
		return nil, err
	}
	twicePerSecond, err := s.newSignInLimit()
	if err != nil {
		return nil, err
	}
	// A browser cannot set the header, so each form carries a key. A second click waits for the first one's answer.
	idempotent, err := dedupe.Idempotency(s.sluice, "checkout", getAccount,
		dedupe.KeyFrom(func(r *http.Request) string { return r.PostFormValue("key") }),
		dedupe.RequireKey(),
		dedupe.Wait(10*time.Second),
		dedupe.OnRefusal(func(w http.ResponseWriter, _ *http.Request, refusal dedupe.Refusal) {
			if errors.Is(refusal.Err, dedupe.ErrMismatch) { // a second seat was clicked on the same page
				refusal.Detail = "You had already chosen another seat. This one was not bought."
			}
			renderMessage(w, refusal.Status, refusal.Detail)
		}))
	if err != nil {
		return nil, err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /{$}", waitingRoom(s.requireSignIn(handler(s.showSeats))))
	mux.Handle("POST /login", waitingRoom(twicePerSecond(handler(s.signIn))))
	mux.Handle("POST /checkout", waitingRoom(s.requireSignIn(idempotent(handler(s.buySeat)))))
	mux.Handle("POST /leave", waitingRoom(handler(s.leaveShop)))
	for _, formPath := range []string{"/login", "/checkout", "/leave"} { // reached by a bookmark or the address bar
		mux.Handle("GET "+formPath, http.RedirectHandler("/", http.StatusSeeOther))
	}
	mux.HandleFunc("GET /goodbye", func(w http.ResponseWriter, _ *http.Request) {
		renderMessage(w, http.StatusOK, "Thank you. Your place in the shop has gone to the next in line.")
	})
	s.Handler = http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(mux, 4096))
	return s, nil
}

func (s *shop) newRoomMiddleware(ctx context.Context) (func(http.Handler) http.Handler, error) {
	// All instances sign the room's cookie with the secret that the first of them generated.
	if err := s.store.SetNX(ctx, secretKey, rand.Text()+rand.Text(), 0).Err(); err != nil {
		return nil, fmt.Errorf("reaching Redis: %w", err)
	}
	secret, err := s.store.Get(ctx, secretKey).Bytes()
	if err != nil {
		return nil, fmt.Errorf("reaching Redis: %w", err)
	}
	room, err := waitroom.New(s.sluice, "concert", waitroom.Config{Capacity: s.capacity, Session: 5 * time.Minute, ClaimWindow: s.claimWindow})
	if err != nil {
		return nil, err
	}
	return waitroom.Middleware(room, waitroom.Options{
		Secrets: [][]byte{secret},
		Title:   "An evening of water music",
		Bypass:  waitroom.Paths("/leave"), // a visitor whose session has ended must not queue in order to leave
	})
}

func (s *shop) newSignInLimit() (func(http.Handler) http.Handler, error) {
	logins, err := ratelimit.New(s.sluice, "login", ratelimit.FixedWindow(2, time.Second))
	if err != nil {
		return nil, err
	}
	options := []ratelimit.MiddlewareOption{
		ratelimit.OnRefusal(func(w http.ResponseWriter, r *http.Request, refusal ratelimit.Refusal) {
			renderPage(w, refusal.Status, "login", readLoginForm(r, "Too many attempts. Try again in a second."))
		}),
	}
	if s.proxy != "" {
		options = append(options, ratelimit.TrustProxies(s.proxy))
	}
	return ratelimit.NewMiddleware(logins, options...)
}
