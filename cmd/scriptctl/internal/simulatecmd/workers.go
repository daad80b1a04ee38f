package simulatecmd

import (
	"context"
	"errors"
	"fmt"
	"math/big"
	"os/exec"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/simulate"
	"github.com/sluice/sluice/loader"
)

const (
	progressInterval     = 3 * time.Second
	maxServerCount       = 8
	minRequestsPerServer = 10_000
)

// replayCandidates replays each candidate, or its suggested limit if share is not nil.
//
// Redis runs scripts on one thread, so each worker has a server of its own. A server that the user named has one worker.
func (s *simulation) replayCandidates(ctx context.Context, traffic *simulate.Traffic, candidates []simulate.Candidate, share *big.Rat) (*simulate.Report, error) {
	ctx, stopSignals := cli.CancelOnSignal(ctx)
	defer stopSignals()
	clients := make([]*loader.Client, 1)
	if s.GetConfiguredURL() == "" {
		clients = make([]*loader.Client, min(runtime.GOMAXPROCS(0), maxServerCount, 1+traffic.Len()/minRequestsPerServer))
	}
	for index := range clients {
		client, stop, err := s.startClient(ctx)
		if err != nil {
			return nil, err
		}
		defer stop()
		clients[index] = client
	}
	replayer := simulate.NewReplayer(s.newProgressPrinter(traffic.Len()*len(candidates)), clients...)
	outcomes := make([]simulate.Outcome, len(candidates))
	for index, candidate := range candidates {
		var err error
		if share != nil {
			candidate, err = replayer.Suggest(ctx, traffic, candidate, share)
		}
		if err == nil {
			outcomes[index], err = replayer.Run(ctx, traffic, candidate)
		}
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(err, simulate.ErrNoLimit):
			return nil, cli.ExitError{Status: cli.ExitRefused, Err: err}
		case err != nil:
			return nil, cli.ClassifyError(err)
		}
	}
	return simulate.NewReport(traffic, outcomes), nil
}

// startClient uses the server that the user named, else a private redis-server, else the embedded server.
func (s *simulation) startClient(ctx context.Context) (client *loader.Client, stop func(), err error) {
	if s.GetConfiguredURL() == "" {
		if client, stop, err = cli.StartPrivateServer(ctx); err == nil || ctx.Err() != nil {
			return client, stop, err
		} else if !errors.Is(err, exec.ErrNotFound) {
			s.PrintNote("Using the embedded server, which is slower: %v", err)
		}
	}
	return s.NewScratchClient(ctx, "simulate")
}

// newProgressPrinter returns a function that counts decisions, and prints the count every progressInterval.
func (s *simulation) newProgressPrinter(totalCount int) func(decisionCount int) {
	var doneCount atomic.Int64
	throttle := &rate.Sometimes{Interval: progressInterval}
	throttle.Do(func() {}) // a short run prints nothing
	return func(decisionCount int) {
		done := doneCount.Add(int64(decisionCount))
		throttle.Do(func() {
			if s.shareText != "" { // the length of a search is not known in advance
				fmt.Fprintf(s.Stderr, "%d decisions so far\n", done)
			} else {
				fmt.Fprintf(s.Stderr, "%d%% of %d decisions\n", 100*done/int64(totalCount), totalCount)
			}
		})
	}
}
