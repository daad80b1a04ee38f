package main

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// paymentTime simulates the call to a card network.
const paymentTime = 100 * time.Millisecond

// The final states of an order at the payment provider.
const (
	orderPaid      = "paid"
	orderCancelled = "cancelled"
)

// A paymentProvider simulates a real one, which takes an idempotency key: the first request for an order decides its
// state, and later ones only report it. That makes it safe when go-redis resends a command after a timeout.
type paymentProvider struct{ store redis.UniversalClient }

func (p paymentProvider) chargeOrder(ctx context.Context, orderID string) (isPaid bool, err error) {
	select {
	case <-time.After(paymentTime):
		return p.finishOrder(ctx, orderID, orderPaid)
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
}

// cancelOrder prevents any later charge, unless the order has been paid already.
func (p paymentProvider) cancelOrder(ctx context.Context, orderID string) (isPaid bool, err error) {
	return p.finishOrder(ctx, orderID, orderCancelled)
}

func (p paymentProvider) finishOrder(ctx context.Context, orderID, state string) (isPaid bool, err error) {
	stored, err := setIfAbsent(ctx, p.store, paymentsKey, orderID, []byte(state))
	return string(stored) == orderPaid, err
}

// listOrders returns the state of each finished order, by its ID.
func (p paymentProvider) listOrders(ctx context.Context) (map[string]string, error) {
	return p.store.HGetAll(ctx, paymentsKey).Result()
}
