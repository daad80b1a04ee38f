package main

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/lock"
)

var seatNames = strings.Fields("A1 A2 A3 A4 A5 A6 B1 B2 B3 B4 B5 B6 C1 C2 C3 C4 C5 C6")

var errSold = errors.New("the seat is sold")

// replaceOrder sets a seat's order to ARGV[3] if it is still ARGV[2]. It returns 1 if the order is now ARGV[3].
var replaceOrder = redis.NewScript(`
if (redis.call("HGET", KEYS[1], ARGV[1]) or "") == ARGV[2] then
  redis.call("HSET", KEYS[1], ARGV[1], ARGV[3])
end
return redis.call("HGET", KEYS[1], ARGV[1]) == ARGV[3] and 1 or 0`)

type seatsPage struct {
	Account string
	// Key makes this page's form one purchase, however often it is sent.
	Key   string
	Seats []seat
	Yours []string
}

type seat struct {
	Name        string
	Sold, Yours bool
}

// An order's ID is a random text, a space and the buyer.
func getBuyer(orderID string) string {
	_, buyer, _ := strings.Cut(orderID, " ")
	return buyer
}

// listOwners returns the owner of each sold seat. A seat is sold when its order is paid, so no failure can separate a
// payment from its seat.
func (s *shop) listOwners(ctx context.Context) (map[string]string, error) {
	orders, err := s.store.HGetAll(ctx, ordersKey).Result()
	if err != nil {
		return nil, err
	}
	states, err := s.payments.listOrders(ctx)
	owners := map[string]string{}
	for name, orderID := range orders {
		if states[orderID] == orderPaid {
			owners[name] = getBuyer(orderID)
		}
	}
	return owners, err
}

func (s *shop) showSeats(w http.ResponseWriter, r *http.Request) error {
	owners, err := s.listOwners(r.Context())
	if err != nil {
		return err
	}
	page := seatsPage{Account: getAccount(r), Key: rand.Text()}
	for _, name := range seatNames {
		isYours := owners[name] == page.Account
		page.Seats = append(page.Seats, seat{Name: name, Sold: owners[name] != "", Yours: isYours})
		if isYours {
			page.Yours = append(page.Yours, name)
		}
	}
	renderPage(w, http.StatusOK, "seats", page)
	return nil
}

func (s *shop) buySeat(w http.ResponseWriter, r *http.Request) error {
	name := strings.ToUpper(strings.TrimSpace(r.PostFormValue("seat")))
	if !slices.Contains(seatNames, name) {
		renderMessage(w, http.StatusBadRequest, "There is no such seat.")
		return nil
	}
	seatLock := lock.NewMutex(s.sluice, "seat:"+name, lock.MaxWait(5*time.Second))
	switch err := seatLock.Do(r.Context(), func(ctx context.Context) error { return s.sellSeat(ctx, name, getAccount(r)) }); {
	case errors.Is(err, errSold):
		renderMessage(w, http.StatusConflict, "Seat "+name+" has been sold. You have not been charged.")
	case errors.Is(err, lock.ErrHeld):
		w.Header().Set("Retry-After", "1") // which also frees the idempotency key, as nothing was done
		renderMessage(w, http.StatusServiceUnavailable, "Others are buying seat "+name+". Try again.")
	case err != nil:
		return err
	default:
		http.Redirect(w, r, "/", http.StatusSeeOther)
	}
	return nil
}

// sellSeat needs the seat's lock, or a second buyer would cancel the order that the first is paying for. A process can
// stall for longer than any lease, so each step is also safe to repeat, to abandon and to run late.
func (s *shop) sellSeat(ctx context.Context, name, buyer string) error {
	previousID, err := s.store.HGet(ctx, ordersKey, name).Result()
	if err == nil {
		var isPaid bool
		if isPaid, err = s.payments.cancelOrder(ctx, previousID); isPaid && getBuyer(previousID) == buyer {
			return nil
		} else if isPaid {
			return errSold
		}
	}
	if err != nil && !errors.Is(err, redis.Nil) {
		return err
	}
	orderID := rand.Text() + " " + buyer
	isCurrent, err := replaceOrder.Run(ctx, s.store, []string{ordersKey}, name, previousID, orderID).Bool()
	if isCurrent {
		isCurrent, err = s.payments.chargeOrder(ctx, orderID)
	}
	if err == nil && !isCurrent {
		return lock.ErrHeld // the lease expired, and another buyer has taken over
	}
	return err
}
