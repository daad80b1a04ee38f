// Package sluiceotel exports a client's events as OpenTelemetry metrics and spans.
package sluiceotel

import (
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/sluice/sluice/observe"
)

const scopeName = "github.com/sluice/sluice/contrib/otel"

const (
	familyKey  = attribute.Key("sluice.family")
	nameKey    = attribute.Key("sluice.name")
	outcomeKey = attribute.Key("sluice.outcome")
)

// NewObserver returns a function for loader.Observer. It records metrics with provider, such as
// otel.GetMeterProvider(). If the context of an event has a recording span, the event also becomes a child of that
// span, from that span's TracerProvider.
func NewObserver(provider metric.MeterProvider) (func(observe.Event), error) {
	meter := provider.Meter(scopeName)
	var errs []error
	newHistogram := func(name, unit, description string, firstBoundary float64) metric.Float64Histogram {
		boundaries := make([]float64, 9)
		for i := range boundaries {
			boundaries[i] = firstBoundary * float64(int(1)<<(2*i))
		}
		histogram, err := meter.Float64Histogram(name,
			metric.WithUnit(unit), metric.WithDescription(description), metric.WithExplicitBucketBoundaries(boundaries...))
		errs = append(errs, err)
		return histogram
	}
	newCounter := func(name, unit, description string) metric.Int64Counter {
		counter, err := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return counter
	}
	decisionDuration := newHistogram("sluice.decision.duration", "s", "Duration of a decision.", 50e-6)
	batchDuration := newHistogram("sluice.batch.duration", "s", "Duration of a batch of calls to Redis.", 50e-6)
	batchSize := newHistogram("sluice.batch.size", "{call}", "Calls in one round trip.", 1)
	lockWaitDuration := newHistogram("sluice.lock.wait.duration", "s", "Duration of an attempt to acquire a lock.", 1e-3)
	lostLocks := newCounter("sluice.lock.lost", "{lock}", "Locks and claims that ended without being released.")
	fallbacks := newCounter("sluice.fallbacks", "{request}", "Requests that were decided without Redis.")
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}

	return func(event observe.Event) {
		ctx, seconds := event.Context, event.Duration.Seconds()
		switch event.Kind {
		case observe.Decision:
			decisionDuration.Record(ctx, seconds, metric.WithAttributes(buildAttributes(event)...))
		case observe.Batch:
			batchDuration.Record(ctx, seconds)
			batchSize.Record(ctx, float64(event.Count))
		case observe.LockWait:
			// Lock names often contain an id, so only the span has the name.
			lockWaitDuration.Record(ctx, seconds, metric.WithAttributes(outcomeKey.String(event.Outcome)))
		case observe.LockLost:
			lostLocks.Add(ctx, 1)
		case observe.Fallback:
			fallbacks.Add(ctx, 1, metric.WithAttributes(buildAttributes(event)...))
		}
		recordSpan(event)
	}, nil
}

// recordSpan backdates the span's start by event.Duration, because an event is reported when it has ended.
func recordSpan(event observe.Event) {
	parent := trace.SpanFromContext(event.Context)
	if !parent.IsRecording() {
		return
	}
	endedAt := time.Now()
	_, span := parent.TracerProvider().Tracer(scopeName).Start(event.Context, "sluice."+string(event.Kind),
		trace.WithTimestamp(endedAt.Add(-event.Duration)), trace.WithAttributes(buildAttributes(event)...))
	if event.Err != nil {
		span.SetStatus(codes.Error, event.Err.Error())
	}
	span.End(trace.WithTimestamp(endedAt))
}

func buildAttributes(event observe.Event) []attribute.KeyValue {
	attributes := []attribute.KeyValue{familyKey.String(event.Family), nameKey.String(event.Name), outcomeKey.String(event.Outcome)}
	if event.Outcome == "" {
		return attributes[:2]
	}
	return attributes
}
