package simulate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

const (
	// maxBatchSize is the most items that a script accepts in one call.
	maxBatchSize = 1000
	// refused marks a refusal in a list of delays.
	refused = -1
)

// A Replayer has the limiter scripts decide requests, each at its own time. It divides the subjects among its workers.
type Replayer struct{ workers []*worker }

type worker struct {
	client *loader.Client
	// keys has one key for each subject of a batch, in one hash slot. They are deleted and reused.
	keys       []string
	onProgress func(decisionCount int)
}

// NewReplayer returns a Replayer with one worker for each client. Each writes under its client's prefix, and calls
// onProgress after each batch.
func NewReplayer(onProgress func(decisionCount int), clients ...*loader.Client) *Replayer {
	r := &Replayer{}
	for _, client := range clients {
		w := &worker{client: client, onProgress: onProgress}
		for index := range maxBatchSize {
			w.keys = append(w.keys, (*core.Client)(client).GetPrefix()+":{subject}:"+strconv.Itoa(index))
		}
		r.workers = append(r.workers, w)
	}
	return r
}

// Run replays traffic under the candidate's rule. It leaves no key behind.
func (r *Replayer) Run(ctx context.Context, traffic *Traffic, candidate Candidate) (Outcome, error) {
	delaysMs, err := r.decideAll(ctx, traffic.requests, candidate.Rule)
	if err != nil {
		return Outcome{}, err
	}
	return newOutcome(traffic, candidate, delaysMs), nil
}

// decideAll returns the delay of each request, or refused. requests is sorted by subject and then by time.
func (r *Replayer) decideAll(ctx context.Context, requests []Request, rule ratelimit.Rule) ([]int64, error) {
	delaysMs, errs, start := make([]int64, len(requests)), make([]error, len(r.workers)), 0
	var running sync.WaitGroup
	for index, w := range r.workers {
		end := max(start, len(requests)*(index+1)/len(r.workers))
		for end > 0 && end < len(requests) && requests[end].Subject == requests[end-1].Subject {
			end++
		}
		shard, shardDelaysMs := requests[start:end], delaysMs[start:end]
		running.Go(func() { errs[index] = w.decideShard(ctx, shard, rule, shardDelaysMs) })
		start = end
	}
	running.Wait()
	return delaysMs, cmp.Or(errs...)
}

func (w *worker) decideShard(ctx context.Context, requests []Request, rule ratelimit.Rule, delaysMs []int64) error {
	// A calendar quota's window is an argument of the whole call, and no state carries over from one window to the next.
	formatArgs := func(atMs int64) string {
		_, args := rule.Script(time.UnixMilli(atMs))
		return fmt.Sprintln(args...)
	}
	isCalendar := formatArgs(0) != formatArgs(shapeEpochMs)
	indexesByWindow, window := map[string][]int{}, ""
	for index, request := range requests {
		if request.Cost > rule.Capacity() { // the script would reject the whole call
			delaysMs[index] = refused
		} else if request.Cost > 0 {
			if isCalendar {
				window = formatArgs(request.AtMs)
			}
			indexesByWindow[window] = append(indexesByWindow[window], index)
		}
	}
	for indexes := range maps.Values(indexesByWindow) {
		if err := w.decideIndexes(ctx, requests, indexes, rule, delaysMs); err != nil {
			_ = w.deleteKeys(context.WithoutCancel(ctx), w.keys) // they also expire
			return err
		}
	}
	return nil
}

func (w *worker) decideIndexes(ctx context.Context, requests []Request, indexes []int, rule ratelimit.Rule, delaysMs []int64) error {
	script, ruleArgs := rule.Script(time.UnixMilli(requests[indexes[0]].AtMs))
	for keyIndex := 0; len(indexes) > 0; {
		batch := indexes[:min(maxBatchSize, len(indexes))]
		keys, times, costs := make([]string, len(batch)), make([]any, len(batch)), make([]any, len(batch))
		var finishedKeys []string
		hasCosts := false
		for item, index := range batch {
			request := requests[index]
			keys[item], times[item], costs[item] = w.keys[keyIndex], request.AtMs, request.Cost
			hasCosts = hasCosts || request.Cost != 1
			if item+1 == len(indexes) || requests[indexes[item+1]].Subject != request.Subject {
				finishedKeys, keyIndex = append(finishedKeys, keys[item]), (keyIndex+1)%len(w.keys)
			}
		}
		args := slices.Concat([]any{"TAKE"}, ruleArgs, []any{"EACH", "NOW"}, times)
		if hasCosts {
			args = append(append(args, "EACH", "COST"), costs...)
		}
		// A call that outlived a cancellation could write after the keys had been deleted.
		reply, err := w.client.Call(context.WithoutCancel(ctx), script, keys, args...)
		if err != nil {
			return err
		}
		for item, index := range batch {
			if delaysMs[index] = refused; reply.Int(item*field.DecisionFieldCount+field.DecisionAllowed) == 1 {
				delaysMs[index] = reply.Int(item*field.DecisionFieldCount + field.DecisionWaitMs)
			}
		}
		if err := errors.Join(ctx.Err(), w.deleteKeys(context.WithoutCancel(ctx), finishedKeys)); err != nil {
			return err
		}
		w.onProgress(len(batch))
		indexes = indexes[len(batch):]
	}
	return nil
}

func (w *worker) deleteKeys(ctx context.Context, keys []string) error {
	if len(keys) == 0 {
		return nil
	}
	return (*core.Client)(w.client).GetRedis().Unlink(ctx, keys...).Err()
}
