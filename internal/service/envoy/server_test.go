package envoy_test

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	typepb "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/internal/service/envoy"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/loader"
)

const config = `
domain: api
descriptors:
  - {key: one, rate_limit: &one {unit: Year, requests_per_unit: 1}}
  - {key: ten, rate_limit: &ten {unit: year, requests_per_unit: 10}, detailed_metric: true}
  - {key: zero, rate_limit: {unit: year, requests_per_unit: 0}}
  - {key: free, rate_limit: {unlimited: true}}
  - {key: shadow, rate_limit: *one, shadow_mode: true}
  - {key: quota, rate_limit: *one, quota_mode: true}
  - {key: path, value: /files/*, rate_limit: *ten, share_threshold: true}
  - {key: path, value: /*, rate_limit: *ten}
  - {key: a, rate_limit: *ten, descriptors: [{key: b, rate_limit: *ten}]}
  - {key: a_b, rate_limit: *ten}
  - {key: log, rate_limit: {rule: sliding log 2/15m}}
  - {key: text, value: blocked, rate_limit: {rule: blocked}}
  - {key: text, value: unlimited, rate_limit: {rule: unlimited}}
  - {key: month, rate_limit: {unit: month, requests_per_unit: 5}}
  - {key: many, rate_limit: {unit: hour, requests_per_unit: 1000000000}}
`

func newServer(client *loader.Client, options envoy.Options, text string) (*envoy.Server, error) {
	server := envoy.NewServer(client, slog.New(slog.DiscardHandler), options)
	file, err := yamlfile.Parse("a.yaml", []byte(text))
	if err != nil {
		return nil, err
	}
	source, err := envoy.DecodeFile(file)
	if err != nil {
		return nil, err
	}
	compiled, err := server.Compile([]*envoy.Source{source})
	if err == nil {
		server.SetConfig(compiled)
	}
	return server, err
}

func requireServer(t testing.TB, client *loader.Client, options envoy.Options) *envoy.Server {
	server, err := newServer(client, options, config)
	if err != nil {
		t.Fatal(err)
	}
	return server
}

// parseRequest reads descriptors such as "key=value;key=value+hits", separated by spaces.
func parseRequest(text string) *rlspb.RateLimitRequest {
	request := &rlspb.RateLimitRequest{Domain: "api"}
	for word := range strings.FieldsSeq(text) {
		descriptor := &descriptorpb.RateLimitDescriptor{}
		entries, hitsText, _ := strings.Cut(word, "+")
		if hits, err := strconv.ParseUint(hitsText, 10, 64); err == nil {
			descriptor.HitsAddend = wrapperspb.UInt64(hits)
		}
		for entry := range strings.SplitSeq(entries, ";") {
			key, value, _ := strings.Cut(entry, "=")
			descriptor.Entries = append(descriptor.Entries, &descriptorpb.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		request.Descriptors = append(request.Descriptors, descriptor)
	}
	return request
}

// formatResponse returns the overall code, and for each descriptor its limit_remaining or "over".
func formatResponse(response *rlspb.RateLimitResponse) string {
	text := response.GetOverallCode().String()
	for _, status := range response.GetStatuses() {
		if status.Code == rlspb.RateLimitResponse_OVER_LIMIT {
			text += " over"
		} else {
			text += fmt.Sprint(" ", status.LimitRemaining)
		}
	}
	return text
}

func TestDecisions(t *testing.T) {
	t.Parallel()
	var twentyDescriptors string
	for i := range 20 {
		twentyDescriptors += fmt.Sprint("ten=", i, " ")
	}
	longValue := strings.Repeat("x", 600)
	scenarios := map[string][][2]string{
		"a refusal costs the other limits nothing": {{"one ten", "OK 0 9"}, {"one ten", "OVER_LIMIT over 9"}, {"zero ten", "OVER_LIMIT over 9"}, {"ten", "OK 8"}},
		"reported usage always counts":             {{"one+5 ten+5", "OVER_LIMIT over 5"}, {"one+0 ten+0", "OVER_LIMIT over 5"}},
		"zero hits only check":                     {{"one+0", "OK 1"}, {"one", "OK 0"}, {"one+0", "OK 0"}, {"one", "OVER_LIMIT over"}, {"one+0", "OVER_LIMIT over"}},
		"hits above every limit":                   {{"ten+18446744073709551615", "OVER_LIMIT over"}, {"ten+18446744073709551615", "OVER_LIMIT over"}, {"ten", "OVER_LIMIT over"}},
		"unlimited and unmatched":                  {{"free other a=1;b=2;c=3", "OK 4294967295 0 0"}},
		"shadow mode":                              {{"shadow zero", "OVER_LIMIT 1 over"}, {"shadow ten", "OK 0 9"}, {"shadow ten", "OK 0 8"}},
		"quota mode": {
			{"quota=a ten", "OK 0 9"}, {"quota=a quota=b ten", "OK over 0 8"}, {"quota=a quota=b ten", "OVER_LIMIT over over 8"},
		},
		"share_threshold":     {{"path=/files/a", "OK 9"}, {"path=/files/b", "OK 8"}, {"path=/a", "OK 9"}, {"path=/b", "OK 9"}},
		"distinct subjects":   {{"a=b_c a_b=c a=1,b=2 a=1;b=2 a=" + longValue + "1 a=" + longValue + "2", "OK 9 9 9 9 9 9"}},
		"repeated descriptor": {{"ten ten", "OK 9 8"}, {"ten ten zero", "OVER_LIMIT 8 8 over"}, {"ten", "OK 7"}},
		"more than 16 descriptors": {
			{twentyDescriptors + "one", "OK" + strings.Repeat(" 9", 20) + " 0"},
			{twentyDescriptors + "one", "OVER_LIMIT" + strings.Repeat(" 9", 20) + " over"},
		},
		"rule": {{"log log", "OK 1 0"}, {"log ten", "OVER_LIMIT over 10"}, {"text=blocked text=unlimited", "OVER_LIMIT over 4294967295"}},
	}
	for deployment, newClient := range map[string]func(...loader.Option) *loader.Client{
		"standalone": testredis.Start(t).Client, "cluster": testredis.StartCluster(t, false).Client,
	} {
		for name, steps := range scenarios {
			server := requireServer(t, newClient(loader.Prefix(name)), envoy.Options{})
			for i, step := range steps {
				if response, err := server.ShouldRateLimit(t.Context(), parseRequest(step[0])); formatResponse(response) != step[1] {
					t.Errorf("%s, %s, step %d: %q and error %v, expected %q", deployment, name, i, formatResponse(response), err, step[1])
				}
			}
		}
	}
}

func TestConcurrentRequestsAreExact(t *testing.T) {
	t.Parallel()
	server := requireServer(t, testredis.Start(t).Client(), envoy.Options{})
	var allowedCount atomic.Int64
	var callers sync.WaitGroup
	for i := range 200 {
		callers.Go(func() {
			response, _ := server.ShouldRateLimit(t.Context(), parseRequest(fmt.Sprint("ten one=", i%8)))
			if response.GetOverallCode() == rlspb.RateLimitResponse_OK {
				allowedCount.Add(1)
			}
		})
	}
	callers.Wait()
	if response, err := server.ShouldRateLimit(t.Context(), parseRequest("ten+0")); allowedCount.Load() != 8 || formatResponse(response) != "OK 2" {
		t.Errorf("%d allowed, then %v and error %v; expected 8 allowed and 2 remaining", allowedCount.Load(), response, err)
	}
}

func TestPeriods(t *testing.T) {
	t.Parallel()
	server := requireServer(t, testredis.Start(t).Client(), envoy.Options{CalendarMonths: true})
	request := parseRequest("log month other")
	override := &descriptorpb.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 3, Unit: typepb.RateLimitUnit_DAY, UnitMultiplier: wrapperspb.UInt32(100)}
	request.Descriptors[2].Limit = override
	response, err := server.ShouldRateLimit(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	if limit := response.Statuses[0].CurrentLimit; limit.Unit != rlspb.RateLimitResponse_RateLimit_MINUTE || limit.UnitMultiplier.GetValue() != 15 {
		t.Errorf("current_limit of a rule: %v", limit)
	}
	getWindowEnd := func(index int) time.Time {
		return time.Now().Add(response.Statuses[index].DurationUntilReset.AsDuration()).Round(time.Hour).UTC()
	}
	if monthEnd, overrideEnd := getWindowEnd(1), getWindowEnd(2); monthEnd.Day() != 1 || overrideEnd.Unix()%(100*86400) != 0 {
		t.Errorf("the calendar month ends at %v, and the window of 100 days at %v", monthEnd, overrideEnd)
	}
	for _, override.Unit = range []typepb.RateLimitUnit{typepb.RateLimitUnit_UNKNOWN, typepb.RateLimitUnit_YEAR} {
		if _, err := server.ShouldRateLimit(t.Context(), request); status.Code(err) != codes.InvalidArgument {
			t.Errorf("override %v: error %v", override, err)
		}
	}
}

func TestMetricSeriesAreBounded(t *testing.T) {
	t.Parallel()
	server := requireServer(t, testredis.Start(t).Client(), envoy.Options{})
	for i := range 150 {
		if _, err := server.ShouldRateLimit(t.Context(), parseRequest(fmt.Sprint("ten=", i, " a=", i))); err != nil {
			t.Fatal(err)
		}
	}
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(server)
	families, err := registry.Gather()
	if err != nil || families[0].GetName() != "sluice_envoy_detailed_hits_total" || len(families[0].Metric) != 100*3 || len(families[1].Metric) != 17*3 {
		t.Errorf("expected 3 series for each of 100 descriptors and 17 limits: %v, %v", families, err)
	}
}

func TestInvalidConfigsNameTheLine(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	for descriptor, expected := range map[string]string{
		"{value: x}":                                                 "a.yaml:4: a descriptor needs a key",
		"{key: first}":                                               `a.yaml:4: descriptor "first" is defined twice`,
		"{key: k, share_threshold: true}":                            "a.yaml:4: share_threshold needs a value that ends with *",
		"{key: k, ratelimit: {}}":                                    `a.yaml:4: unknown key "ratelimit"`,
		"{key: k, rate_limit: {\nunit: hours}}":                      `a.yaml:5: unit must be second, minute, hour, day, week, month or year, not "hours"`,
		"{key: k, rate_limit: {unit: day, unlimited: true}}":         "a.yaml:4: unlimited cannot be combined with unit",
		"{key: k, rate_limit: {unit: day, rule: 1/s}}":               "a.yaml:4: rule cannot be combined",
		"{key: k, rate_limit: {rule: leaky bucket 1/s}}":             `a.yaml:4: rule "leaky bucket 1/s" must delay`,
		"{key: k, rate_limit: {rule: in flight 4}}":                  `a.yaml:4: rule "in flight 4" must delay`,
		"{key: k, rate_limit: {unlimited: true, replaces: [{}]}}":    "a.yaml:4: replaces needs the name of another limit",
		"{key: k, rate_limit: {unit: day, requests_per_unit: many}}": "a.yaml:4: expected an integer",
	} {
		_, err := newServer(client, envoy.Options{}, "domain: api\ndescriptors:\n- key: first\n- "+strings.ReplaceAll(descriptor, "\n", "\n  "))
		if err == nil || !strings.HasPrefix(err.Error(), expected) {
			t.Errorf("%s: error %v, expected %s", descriptor, err, expected)
		}
	}
}

func FuzzConfig(f *testing.F) {
	client := testredis.Start(f).Client()
	f.Add(config)
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := newServer(client, envoy.Options{}, text); err != nil && !strings.HasPrefix(err.Error(), "a.yaml") {
			t.Errorf("error %q does not name the file", err)
		}
	})
}

// BenchmarkShouldRateLimit measures a decision without gRPC, for its allocations and CPU profile.
func BenchmarkShouldRateLimit(b *testing.B) {
	server := requireServer(b, testredis.Start(b).Client(), envoy.Options{})
	for _, descriptors := range []string{"many=1", "many=1 many=2 many=3"} {
		b.Run(descriptors, func(b *testing.B) {
			request := parseRequest(descriptors)
			ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
			defer cancel()
			b.ReportAllocs()
			b.SetParallelism(32)
			b.RunParallel(func(iterations *testing.PB) {
				for iterations.Next() {
					if _, err := server.ShouldRateLimit(ctx, request); err != nil {
						b.Error(err)
					}
				}
			})
		})
	}
}
