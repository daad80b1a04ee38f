package sluicegocron_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/google/uuid"

	sluicegocron "github.com/sluice/sluice/contrib/gocron"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
)

// statusMonitor is a gocron.Monitor that receives the status of each run.
type statusMonitor chan gocron.JobStatus

func (m statusMonitor) IncrementJob(_ uuid.UUID, _ string, _ []string, status gocron.JobStatus) {
	m <- status
}

func (statusMonitor) RecordJobTiming(time.Time, time.Time, uuid.UUID, string, []string) {}

// runJob starts a scheduler, lets it try a short job once, and shuts it down.
func runJob(t *testing.T, option gocron.SchedulerOption, jobName string) gocron.JobStatus {
	t.Helper()
	monitor := make(statusMonitor, 1)
	scheduler, err := gocron.NewScheduler(option, gocron.WithMonitor(monitor))
	adaptertest.RequireNoError(t, err)
	_, err = scheduler.NewJob(gocron.OneTimeJob(gocron.OneTimeJobStartImmediately()), gocron.NewTask(func() {}), gocron.WithName(jobName))
	adaptertest.RequireNoError(t, err)
	scheduler.Start()
	status := <-monitor
	adaptertest.RequireNoError(t, scheduler.Shutdown())
	return status
}

func TestLateSchedulerDoesNotRepeatAShortJob(t *testing.T) {
	server := testredis.Start(t)
	locker := sluicegocron.NewLocker(server.Client(), "cron")
	locker.MaxClockSkew = time.Hour
	early, late := gocron.WithDistributedLocker(locker), gocron.WithDistributedLocker(sluicegocron.NewLocker(server.Client(), "cron"))
	for range 2 {
		adaptertest.AssertEqual(t, "early scheduler", runJob(t, early, "invoices"), gocron.Success)
		adaptertest.AssertEqual(t, "late scheduler", runJob(t, late, "invoices"), gocron.Skip)
	}
	adaptertest.AssertEqual(t, "another job", runJob(t, late, "reports"), gocron.Success)
}

func TestLockerReleasesAfterTheJobAndMaxClockSkew(t *testing.T) {
	client := testredis.Start(t).Client()
	for _, maxClockSkew := range []time.Duration{0, 200 * time.Millisecond} {
		locker := sluicegocron.NewLocker(client, maxClockSkew.String())
		locker.MaxClockSkew = maxClockSkew
		run, err := locker.Lock(t.Context(), "invoices")
		adaptertest.RequireNoError(t, err)
		_, err = locker.Lock(t.Context(), "invoices")
		adaptertest.AssertEqual(t, "an overlapping run gets ErrHeld", errors.Is(err, lock.ErrHeld), true)
		adaptertest.RequireNoError(t, run.Unlock(t.Context()))
		testredis.WaitUntil(t, "the mutex is released", func() bool {
			status, err := lock.Inspect(t.Context(), client, maxClockSkew.String()+":invoices")
			return err == nil && len(status.Holders) == 0
		})
	}
}

func TestOnlyTheLeaderRunsJobs(t *testing.T) {
	server := testredis.Start(t)
	first, second := sluicegocron.NewElector(server.Client(), "cron"), sluicegocron.NewElector(server.Client(), "cron")
	first.MaxClockSkew = 200 * time.Millisecond
	var lastRunAt time.Time
	for _, jobName := range []string{"invoices", "reports"} {
		lastRunAt = time.Now()
		adaptertest.AssertEqual(t, "leader", runJob(t, gocron.WithDistributedElector(first), jobName), gocron.Success)
		adaptertest.AssertEqual(t, "follower", runJob(t, gocron.WithDistributedElector(second), jobName), gocron.Skip)
	}
	adaptertest.RequireNoError(t, first.Close(t.Context()))
	adaptertest.AssertEqual(t, "Close has waited for MaxClockSkew", time.Since(lastRunAt) >= first.MaxClockSkew, true)
	adaptertest.AssertEqual(t, "closed elector", first.IsLeader(t.Context()), sluicegocron.ErrClosed)
	adaptertest.AssertEqual(t, "successor", runJob(t, gocron.WithDistributedElector(second), "invoices"), gocron.Success)

	second.MaxClockSkew = time.Hour
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	adaptertest.AssertEqual(t, "interrupted Close", second.Close(cancelled), context.Canceled)
	err := sluicegocron.NewElector(server.Client(), "cron").IsLeader(t.Context())
	adaptertest.AssertEqual(t, "the lease remains", errors.Is(err, lock.ErrHeld), true)
}
