package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

// policySuite compares a limiter with and without stored policy and bans. Each subject has an override.
func policySuite(s *session) {
	for _, callers := range []int{1, 256} {
		s.table(fmt.Sprintf("Stored policy with 100,000 overrides, %d at a time", callers), func() {
			subjects := subjectNames(100_000, 12)
			s.compare(comparison{callers: callers, contenders: []contender{
				s.newPolicyContender("sluice, no option", subjects, false),
				s.newPolicyContender("sluice, StoredPolicy", subjects, true, ratelimit.StoredPolicy()),
				s.newPolicyContender("sluice, Ban", subjects, false, ratelimit.Ban(10, time.Minute, time.Minute, time.Hour)),
			}})
		})
	}
}

func (s *session) newPolicyContender(name string, subjects []string, hasOverrides bool, options ...ratelimit.Option) contender {
	server, rule := testredis.Start(s), ratelimit.TokenBucket(1000, limitPeriod)
	client, defaultRule := server.Client(), rule
	if hasOverrides {
		defaultRule = ratelimit.Blocked() // so that a missed override fails the run
		entries := make([]ratelimit.PolicyEntry, len(subjects))
		for i, subject := range subjects {
			entries[i] = ratelimit.PolicyEntry{Kind: ratelimit.OverrideEntry, Subject: subject, Rule: rule}
		}
		policy, err := ratelimit.NewPolicy(client, "api")
		s.must(err)
		_, err = policy.Import(context.Background(), entries, ratelimit.ImportOptions{})
		s.must(err)
	}
	limiter, err := ratelimit.New(client, "api", defaultRule, options...)
	s.must(err)
	takeUnit := func(ctx context.Context, index int) error {
		result, err := limiter.Allow(ctx, subjects[index])
		if err == nil && !result.Allowed {
			return errors.New("a request was refused")
		}
		return err
	}
	s.fill(len(subjects), takeUnit)
	return contender{name: name, servers: []*testredis.Server{server}, op: func(ctx context.Context, _ int, random uint64) error {
		return takeUnit(ctx, int(random%uint64(len(subjects))))
	}}
}
