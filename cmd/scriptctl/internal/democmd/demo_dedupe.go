package democmd

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

func playDuplicates(ctx context.Context, out io.Writer, client *loader.Client) error {
	const guardName, orderID = "payments", "order-17"
	guard, err := dedupe.New(client, guardName)
	if err != nil {
		return err
	}
	fmt.Fprint(out, "One payment is submitted five times, with the same idempotency key.\n\n")
	errTimeout := errors.New("the card network timed out")
	var unexpectedErr error
	submitPayment := func(label, amount string, charge func(context.Context) ([]byte, error)) {
		result, err := guard.Do(ctx, orderID, []byte(amount), charge)
		switch {
		case errors.Is(err, errTimeout), errors.Is(err, dedupe.ErrInProgress), errors.Is(err, dedupe.ErrMismatch):
			fmt.Fprintf(out, "%-28s error: %v\n", label, err)
		case err != nil:
			unexpectedErr = err
		case result.Duplicate:
			fmt.Fprintf(out, "%-28s replayed: %s\n", label, result.Value)
		default:
			fmt.Fprintf(out, "%-28s charged: %s\n", label, result.Value)
		}
	}
	chargeCount := 0
	chargeCard := func(context.Context) ([]byte, error) {
		chargeCount++
		return fmt.Appendf(nil, "receipt %d", chargeCount), nil
	}
	submitPayment("first attempt", "$25", func(context.Context) ([]byte, error) { return nil, errTimeout })
	submitPayment("retry", "$25", func(ctx context.Context) ([]byte, error) {
		submitPayment("double click during a retry", "$25", chargeCard)
		return chargeCard(ctx)
	})
	submitPayment("retry after a lost response", "$25", chargeCard)
	submitPayment("same key, another amount", "$90", chargeCard)
	fmt.Fprintf(out, "\nThe card was charged %d time(s).\n", chargeCount)
	c := (*core.Client)(client)
	return errors.Join(unexpectedErr, c.GetRedis().Del(ctx, dedupe.Key(c.GetPrefix(), guardName, orderID)).Err())
}
