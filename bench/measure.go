package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sluice/sluice/internal/testredis"
)

// An operation is one unit of work. It gets its caller's number, and a random number to pick a subject by.
type operation func(ctx context.Context, caller int, random uint64) error

// A sample is the figures of one round, or the medians of several. Times are in microseconds.
type sample struct {
	perSecond, p50, p99 float64
	// Per operation.
	redisCPU, ownCPU, allocations float64
}

// callTimeout is how long a call may outlast its round. A lock library that misses a wake-up would wait forever.
const callTimeout = 10 * time.Second

// measureRound has callers repeat op, each as fast as it can, for a time. It reports false if a caller got stuck.
func (s *session) measureRound(servers []*testredis.Server, callers int, length time.Duration, op operation) (sample, bool) {
	round, endRound := context.WithTimeout(context.Background(), length+callTimeout)
	defer endRound()
	var stop atomic.Bool
	var done atomic.Int64
	var running sync.WaitGroup
	latencies, failures := make([][]float64, callers), make([]error, callers)
	// Timing every call would take a share of the two cores that the fastest contenders would feel.
	timeEvery := min(callers, 16)

	runtime.GC()
	redisBefore, ownBefore, allocationsBefore, started := s.redisCPU(servers), ownCPU(), allocations(), time.Now()
	for caller := range callers {
		running.Go(func() {
			// A service's calls can be cancelled, which costs some libraries more than others.
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			defer context.AfterFunc(round, cancel)()
			count := 0
			for ; !stop.Load() && failures[caller] == nil; count++ {
				if (count+caller)%timeEvery != 0 {
					failures[caller] = op(ctx, caller, rand.Uint64())
					continue
				}
				began := time.Now()
				failures[caller] = op(ctx, caller, rand.Uint64())
				latencies[caller] = append(latencies[caller], microseconds(time.Since(began)))
			}
			done.Add(int64(count))
		})
	}
	time.Sleep(length)
	stop.Store(true)
	running.Wait()
	if round.Err() != nil {
		return sample{}, false
	}
	elapsed, count := time.Since(started), float64(done.Load())
	result := sample{
		perSecond:   count / elapsed.Seconds(),
		ownCPU:      (ownCPU() - ownBefore) / count,
		allocations: (allocations() - allocationsBefore) / count,
		redisCPU:    (s.redisCPU(servers) - redisBefore) / count,
	}
	s.must(errors.Join(failures...))
	all := slices.Concat(latencies...)
	result.p50, result.p99 = percentile(all, 50), percentile(all, 99)
	return result, true
}

// redisCPU returns the microseconds that the servers have spent, in the kernel too.
func (s *session) redisCPU(servers []*testredis.Server) (total float64) {
	for _, server := range servers {
		total += 1e6 * (s.info(server, "CPU", "used_cpu_sys") + s.info(server, "CPU", "used_cpu_user"))
	}
	return total
}

func (s *session) info(server *testredis.Server, section, field string) float64 {
	number, err := strconv.ParseFloat(server.Admin.InfoMap(context.Background(), section).Item(section, field), 64)
	s.must(err)
	return number
}

func ownCPU() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // cannot fail with these arguments
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e3
}

func allocations() float64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.Mallocs)
}

func microseconds(d time.Duration) float64 { return float64(d) / 1e3 }

// percentile sorts values.
func percentile(values []float64, percent int) float64 {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[len(values)*percent/100]
}

func computeMedians(samples []sample) sample {
	median := func(figure func(sample) float64) float64 {
		var values []float64
		for _, s := range samples {
			values = append(values, figure(s))
		}
		return percentile(values, 50)
	}
	return sample{
		median(func(s sample) float64 { return s.perSecond }),
		median(func(s sample) float64 { return s.p50 }),
		median(func(s sample) float64 { return s.p99 }),
		median(func(s sample) float64 { return s.redisCPU }),
		median(func(s sample) float64 { return s.ownCPU }),
		median(func(s sample) float64 { return s.allocations }),
	}
}

// fill runs a set-up step for 0 to count-1, on many goroutines.
func (s *session) fill(count int, step func(ctx context.Context, i int) error) {
	var workers sync.WaitGroup
	failures := make([]error, 256)
	for worker := range failures {
		workers.Go(func() {
			for i := worker; i < count && failures[worker] == nil; i += len(failures) {
				failures[worker] = step(context.Background(), i)
			}
		})
	}
	workers.Wait()
	s.must(errors.Join(failures...))
}
