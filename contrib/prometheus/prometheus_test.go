package sluiceprometheus_test

import (
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	sluiceprometheus "github.com/sluice/sluice/contrib/prometheus"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
)

func TestEventsBecomeMetrics(t *testing.T) {
	collector, registry := sluiceprometheus.NewCollector(), prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	assertMetrics := func(expectedLines ...string) {
		t.Helper()
		page := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest("GET", "/", nil))
		for _, expected := range expectedLines {
			if !strings.Contains(page.Body.String(), expected) {
				t.Errorf("no %s in:\n%s", expected, page.Body)
			}
		}
	}
	assertMetrics("sluice_locks_lost_total 0")
	adaptertest.EmitEvents(t.Context(), t, collector.Observe)
	assertMetrics(
		`sluice_decision_seconds_count{family="limit",name="page",outcome="allowed"} 1`,
		`sluice_decision_seconds_count{family="limit",name="page",outcome="refused"} 2`,
		`sluice_lock_wait_seconds_count{outcome="allowed"} 1`,
		`sluice_fallbacks_total{family="limit",name="page",outcome="allowed"} 1`,
		"sluice_locks_lost_total 1", "sluice_batch_calls_count", "sluice_redis_round_trip_seconds_count")
}
