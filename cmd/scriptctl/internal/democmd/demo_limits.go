package democmd

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

const (
	demoLimit    = 5
	demoPeriodMs = 1000
	demoColumnMs = 50
	demoColumns  = 72
	demoEpochMs  = 1_800_000_000_000
)

// generateTraffic is the number of requests in each column: one that opens a window, a burst on each side of that
// window's end, and then a steady stream at twice the limit.
func generateTraffic() (requests [demoColumns]int) {
	requests[0], requests[18], requests[21] = 1, 8, 8
	for column := 36; column < 60; column += 2 {
		requests[column] = 1
	}
	return requests
}

func playLimits(ctx context.Context, out io.Writer, client *loader.Client) error {
	fmt.Fprintf(out, "The same requests through five limiters, each set to %d per second.\n", demoLimit)
	fmt.Fprintf(out, "A digit is how many got through in those %d ms.\n\n%17s", demoColumnMs, "")
	for second := range demoColumns*demoColumnMs/1000 + 1 {
		fmt.Fprintf(out, "%-*s", 1000/demoColumnMs, fmt.Sprintf("%ds", second))
	}
	fmt.Fprintln(out)
	drawRow(out, "requests", generateTraffic())
	for _, script := range []string{"token_bucket", "leaky_bucket", "fixed_window", "sliding_log", "sliding_counter"} {
		passed, err := sendDemoTraffic(ctx, client, script)
		if err != nil {
			return err
		}
		drawRow(out, script, passed)
	}
	return nil
}

// sendDemoTraffic returns how many requests leave in each column, on a simulated clock.
func sendDemoTraffic(ctx context.Context, client *loader.Client, script string) (passed [demoColumns]int, err error) {
	key := []string{(*core.Client)(client).GetPrefix() + ":" + script}
	for column, requests := range generateTraffic() {
		for range requests {
			reply, err := client.Call(ctx, script, key, "TAKE", demoLimit, demoPeriodMs, "NOW", demoEpochMs+int64(column*demoColumnMs))
			if err != nil {
				return passed, err
			}
			if departureColumn := column + int(reply.Int(2))/demoColumnMs; reply.Int(0) == 1 && departureColumn < demoColumns {
				passed[departureColumn]++
			}
		}
	}
	_, err = client.Call(ctx, script, key, "RESET")
	return passed, err
}

func drawRow(out io.Writer, title string, counts [demoColumns]int) {
	var row strings.Builder
	total, maxBurst, lastSecond := 0, 0, 0
	for column, count := range counts {
		row.WriteString(strings.Replace(fmt.Sprint(count), "0", "·", 1))
		total += count
		lastSecond += count
		if expiredColumn := column - demoPeriodMs/demoColumnMs; expiredColumn >= 0 {
			lastSecond -= counts[expiredColumn]
		}
		maxBurst = max(maxBurst, lastSecond)
	}
	fmt.Fprintf(out, "%-17s%s  %2d in all, at most %2d in one second\n", title, row.String(), total, maxBurst)
}
