package sluiceotel_test

import (
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	sluiceotel "github.com/sluice/sluice/contrib/otel"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
)

func formatSeries(name string, attributes attribute.Set) string {
	return name + "{" + attributes.Encoded(attribute.DefaultEncoder()) + "}"
}

func TestEventsBecomeMetricsAndChildSpans(t *testing.T) {
	reader, recorder := metric.NewManualReader(), tracetest.NewSpanRecorder()
	observer, err := sluiceotel.NewObserver(metric.NewMeterProvider(metric.WithReader(reader)))
	adaptertest.RequireNoError(t, err)
	ctx, parent := trace.NewTracerProvider(trace.WithSpanProcessor(recorder)).Tracer("test").Start(t.Context(), "request")
	adaptertest.EmitEvents(ctx, t, observer)

	counts := map[string]int64{}
	for _, span := range recorder.Ended() {
		counts[formatSeries(span.Name(), attribute.NewSet(span.Attributes()...))]++
		adaptertest.AssertEqual(t, span.Name()+": parent", span.Parent().SpanID(), parent.SpanContext().SpanID())
		switch span.Name() {
		case "sluice.lock_wait":
			adaptertest.AssertEqual(t, "lock_wait has a duration", span.EndTime().After(span.StartTime()), true)
			adaptertest.AssertEqual(t, "lock_wait: status", span.Status().Code, codes.Unset)
		case "sluice.lock_lost", "sluice.fallback":
			adaptertest.AssertEqual(t, span.Name()+": status", span.Status().Code, codes.Error)
		}
	}
	var collected metricdata.ResourceMetrics
	adaptertest.RequireNoError(t, reader.Collect(t.Context(), &collected))
	for _, instrument := range collected.ScopeMetrics[0].Metrics {
		switch data := instrument.Data.(type) {
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints {
				counts[formatSeries(instrument.Name, point.Attributes)] = int64(point.Count)
			}
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				counts[formatSeries(instrument.Name, point.Attributes)] = point.Value
			}
		}
	}

	const page, job = "{sluice.family=limit,sluice.name=page,sluice.outcome=", "{sluice.family=lock,sluice.name=job:7"
	for series, expected := range map[string]int64{
		// Spans.
		"sluice.decision" + page + "allowed}":                 1,
		"sluice.decision" + page + "refused}":                 2,
		"sluice.fallback" + page + "allowed}":                 1,
		"sluice.lock_wait" + job + ",sluice.outcome=allowed}": 1,
		"sluice.lock_lost" + job + "}":                        1,
		// Metrics.
		"sluice.decision.duration" + page + "refused}":      2,
		"sluice.fallbacks" + page + "allowed}":              1,
		"sluice.lock.wait.duration{sluice.outcome=allowed}": 1,
		"sluice.lock.lost{}":                                1,
	} {
		adaptertest.AssertEqual(t, series, counts[series], expected)
	}
	adaptertest.AssertEqual(t, "batches are recorded", counts["sluice.batch.size{}"] > 0 && counts["sluice.batch.duration{}"] > 0, true)
}
