package envoy

import (
	"maps"
	"sync"
	"sync/atomic"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice/sluice/internal/keyname"
)

// maxDetailedSeries bounds the descriptors of one limit that get series of their own through detailed_metric.
const maxDetailedSeries = 100

const (
	requestOK = iota
	requestOverLimit
	requestShadowed
	requestUnmatched
	requestInvalid
	requestFailed
	requestOutcomeCount
)

const (
	hitWithinLimit = iota
	hitOverLimit
	hitShadowed
	hitOutcomeCount
)

var (
	requestOutcomeNames = [requestOutcomeCount]string{"ok", "over_limit", "shadow_mode", "unmatched", "invalid", "failed"}
	hitOutcomeNames     = [hitOutcomeCount]string{"within_limit", "over_limit", "shadow_mode"}

	requestsMetric = prometheus.NewDesc("sluice_envoy_requests_total",
		"Requests to the rate limit service.", []string{"outcome"}, nil)
	hitsMetric = prometheus.NewDesc("sluice_envoy_hits_total",
		"Hits for each limit of the config.", []string{"domain", "limit", "outcome"}, nil)
	detailedHitsMetric = prometheus.NewDesc("sluice_envoy_detailed_hits_total",
		"Hits for the first descriptors of each limit that has detailed_metric or value_to_metric.",
		[]string{"domain", "limit", "descriptor", "outcome"}, nil)
)

type counterLabels struct{ domain, limit string }

type hitCounts [hitOutcomeCount]atomic.Uint64

// hitCounters belongs to one limit. It lives in the Config, so that a removed limit leaves no series behind.
type hitCounters struct {
	total hitCounts

	mutex    sync.Mutex
	detailed map[string]*hitCounts
}

func (s *Server) countRequest(request *rlspb.RateLimitRequest, checks []check) {
	outcome := requestUnmatched
	for i := range checks {
		if checks[i].limit != nil {
			outcome = requestOK
			checks[i].countHits(request.Descriptors[i].Entries)
		}
	}
	if isRefused(checks) {
		if outcome = requestOverLimit; s.options.ShadowMode {
			outcome = requestShadowed
		}
	}
	s.requestCounts[outcome].Add(1)
}

func (c *check) countHits(entries []*requestEntry) {
	outcome := hitWithinLimit
	if c.isOverLimit() {
		outcome = hitOverLimit
	} else if c.isLimited() && !c.result.Allowed {
		outcome = hitShadowed
	}
	c.limit.counters.total[outcome].Add(uint64(c.hits))
	if !c.limit.isDetailed {
		return
	}
	label := make([]byte, 0, 128)
	for i, level := range c.limit.levels {
		value := level.value
		if level.isDetailed && !level.isShared {
			value = entries[i].GetValue()
		}
		label = appendEntry(label, entries[i].GetKey(), value)
	}
	if counts := c.limit.counters.getDetailedCounts(label); counts != nil {
		counts[outcome].Add(uint64(c.hits))
	}
}

// getDetailedCounts returns nil if label is too long, or is new and the limit has maxDetailedSeries already.
func (h *hitCounters) getDetailedCounts(label []byte) *hitCounts {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	counts := h.detailed[string(label)]
	if counts == nil && len(h.detailed) < maxDetailedSeries && len(label) <= keyname.MaxLength {
		if h.detailed == nil {
			h.detailed = map[string]*hitCounts{}
		}
		counts = &hitCounts{}
		h.detailed[string(label)] = counts
	}
	return counts
}

// Describe implements prometheus.Collector.
func (s *Server) Describe(descriptions chan<- *prometheus.Desc) {
	descriptions <- requestsMetric
	descriptions <- hitsMetric
	descriptions <- detailedHitsMetric
}

// Collect implements prometheus.Collector.
func (s *Server) Collect(metrics chan<- prometheus.Metric) {
	for outcome, name := range requestOutcomeNames {
		metrics <- prometheus.MustNewConstMetric(requestsMetric, prometheus.CounterValue, float64(s.requestCounts[outcome].Load()), name)
	}
	config := s.config.Load()
	if config == nil {
		return
	}
	for labels, counters := range config.counters {
		counters.total.collect(metrics, hitsMetric, labels.domain, labels.limit)
		counters.mutex.Lock()
		detailed := maps.Clone(counters.detailed)
		counters.mutex.Unlock()
		for descriptor, counts := range detailed {
			counts.collect(metrics, detailedHitsMetric, labels.domain, labels.limit, descriptor)
		}
	}
}

func (h *hitCounts) collect(metrics chan<- prometheus.Metric, description *prometheus.Desc, labels ...string) {
	for outcome, name := range hitOutcomeNames {
		metrics <- prometheus.MustNewConstMetric(description, prometheus.CounterValue, float64(h[outcome].Load()), append(labels, name)...)
	}
}
