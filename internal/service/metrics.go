package service

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sluice/sluice/observe"
)

// metrics has no label that a request can choose: names come from the config.
type metrics struct {
	registry *prometheus.Registry

	decisions, fallbacks, reloads *prometheus.CounterVec
	configValid                   *prometheus.GaugeVec
	redisUp                       prometheus.Gauge
	roundTripSeconds              prometheus.Histogram
}

func newMetrics() *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory, eventLabels := promauto.With(registry), []string{"family", "name", "outcome"}
	return &metrics{
		registry: registry,
		decisions: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "sluice_decisions_total", Help: "Decisions of limiters, duplicate guards and waiting rooms.",
		}, eventLabels),
		fallbacks: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "sluice_fallbacks_total", Help: "Requests that were decided without Redis.",
		}, eventLabels),
		reloads: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "sluice_reloads_total", Help: "Reloads of the config and of TLS files.",
		}, []string{"source", "outcome"}),
		configValid: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sluice_last_reload_successful", Help: "0 if the newest version was rejected and an older one is in effect.",
		}, []string{"source"}),
		redisUp: factory.NewGauge(prometheus.GaugeOpts{
			Name: "sluice_redis_up", Help: "1 if the last Redis health check passed.",
		}),
		roundTripSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "sluice_redis_round_trip_seconds", Help: "Duration of a batch of calls to Redis.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 14),
		}),
	}
}

func (m *metrics) observeEvent(event observe.Event) {
	switch event.Kind {
	case observe.Decision:
		m.decisions.WithLabelValues(event.Family, event.Name, event.Outcome).Inc()
	case observe.Fallback:
		m.fallbacks.WithLabelValues(event.Family, event.Name, event.Outcome).Inc()
	case observe.Batch:
		m.roundTripSeconds.Observe(event.Duration.Seconds())
	}
}

func (m *metrics) recordReload(source string, err error) {
	outcome := "applied"
	if err != nil {
		outcome = "rejected"
	}
	m.configValid.WithLabelValues(source).Set(convertToGauge(err == nil))
	m.reloads.WithLabelValues(source, outcome).Inc()
}

func convertToGauge(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
