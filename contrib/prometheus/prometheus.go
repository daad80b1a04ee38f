// Package sluiceprometheus exports a client's events as Prometheus metrics.
package sluiceprometheus

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice/sluice/observe"
)

// Collector is a prometheus.Collector of the events given to Observe. Several clients can share one.
type Collector struct {
	decisionSeconds, lockWaitSeconds *prometheus.HistogramVec
	batchCalls, roundTripSeconds     *prometheus.HistogramVec
	lostLocks, fallbacks             *prometheus.CounterVec
}

// NewCollector returns a collector to register. Pass its Observe method to loader.Observer.
func NewCollector() *Collector {
	newHistogram := func(name, help string, firstBucket float64, labels ...string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Namespace: "sluice", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(firstBucket, 4, 9),
		}, labels)
	}
	newCounter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: "sluice", Name: name, Help: help}, labels)
	}
	c := &Collector{
		decisionSeconds:  newHistogram("decision_seconds", "Duration of a decision.", 50e-6, "family", "name", "outcome"),
		roundTripSeconds: newHistogram("redis_round_trip_seconds", "Duration of a batch of calls to Redis.", 50e-6),
		batchCalls:       newHistogram("batch_calls", "Calls in one round trip.", 1),
		// Lock names often contain an id, so they are not a label.
		lockWaitSeconds: newHistogram("lock_wait_seconds", "Duration of an attempt to acquire a lock.", 1e-3, "outcome"),
		lostLocks:       newCounter("locks_lost_total", "Locks and claims that ended without being released."),
		fallbacks:       newCounter("fallbacks_total", "Requests that were decided without Redis.", "family", "name", "outcome"),
	}
	c.lostLocks.WithLabelValues() // a series that starts at 1 would hide the first loss from increase()
	return c
}

// Observe records event. It is safe for concurrent use.
func (c *Collector) Observe(event observe.Event) {
	switch event.Kind {
	case observe.Decision:
		c.decisionSeconds.WithLabelValues(event.Family, event.Name, event.Outcome).Observe(event.Duration.Seconds())
	case observe.Batch:
		c.roundTripSeconds.WithLabelValues().Observe(event.Duration.Seconds())
		c.batchCalls.WithLabelValues().Observe(float64(event.Count))
	case observe.LockWait:
		c.lockWaitSeconds.WithLabelValues(event.Outcome).Observe(event.Duration.Seconds())
	case observe.LockLost:
		c.lostLocks.WithLabelValues().Inc()
	case observe.Fallback:
		c.fallbacks.WithLabelValues(event.Family, event.Name, event.Outcome).Inc()
	}
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, vector := range c.listVectors() {
		vector.Describe(descriptions)
	}
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(metrics chan<- prometheus.Metric) {
	for _, vector := range c.listVectors() {
		vector.Collect(metrics)
	}
}

func (c *Collector) listVectors() []prometheus.Collector {
	return []prometheus.Collector{c.decisionSeconds, c.roundTripSeconds, c.batchCalls, c.lockWaitSeconds, c.lostLocks, c.fallbacks}
}
