package limit_test

import (
	"math/big"
	"slices"
)

// A model states an algorithm by its definition, in exact arithmetic. Waits are found by search, so that
// they are independent of the scripts' formulas.
type model interface {
	// remaining must not change the state, and never falls as now grows.
	remaining(now int64) int64
	take(now, units int64)
}

type refundingModel interface {
	// refund returns the latest units.
	refund(now, units int64)
}

func findMinWait(m model, now, units int64) int64 {
	low, high := int64(0), int64(1)<<43
	for low < high {
		if middle := (low + high) / 2; m.remaining(now+middle) >= units {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low
}

func newRatio(a, b, divisor int64) *big.Rat {
	return new(big.Rat).SetFrac(new(big.Int).Mul(big.NewInt(a), big.NewInt(b)), big.NewInt(divisor))
}

func roundDown(r *big.Rat) int64 { return new(big.Int).Div(r.Num(), r.Denom()).Int64() }

type bucketModel struct {
	limit, period, capacity, at int64
	tokens                      *big.Rat
}

func (m *bucketModel) getLevel(now, added int64) *big.Rat {
	level := newRatio(now-m.at, m.limit, m.period)
	level.Add(level, m.tokens).Add(level, big.NewRat(added, 1))
	if full := big.NewRat(m.capacity, 1); level.Cmp(full) > 0 {
		return full
	}
	return level
}

func (m *bucketModel) remaining(now int64) int64 { return roundDown(m.getLevel(now, 0)) }

func (m *bucketModel) take(now, units int64) {
	level := m.getLevel(now, 0)
	m.tokens, m.at = level.Sub(level, big.NewRat(units, 1)), now
}

func (m *bucketModel) refund(now, units int64) { m.tokens, m.at = m.getLevel(now, units), now }

type intervalModel struct{ limit, period, capacity, tokens, lastRefill int64 }

func (m *intervalModel) remaining(now int64) int64 {
	if refilled := newRatio((now-m.lastRefill)/m.period, m.limit, 1); refilled.Cmp(big.NewRat(m.capacity-m.tokens, 1)) < 0 {
		return m.tokens + roundDown(refilled)
	}
	return m.capacity
}

func (m *intervalModel) take(now, units int64) {
	if m.tokens = m.remaining(now); m.tokens == m.capacity {
		m.lastRefill = now
	}
	m.lastRefill += (now - m.lastRefill) / m.period * m.period
	m.tokens -= units
}

func (m *intervalModel) refund(now, units int64) {
	m.take(now, 0)
	m.tokens = min(m.capacity, m.tokens+units)
}

type windowModel struct {
	limit, period, used, end int64
	align                    *int64
}

func (m *windowModel) remaining(now int64) int64 {
	if now >= m.end {
		return m.limit
	}
	return m.limit - m.used
}

func (m *windowModel) take(now, units int64) {
	if m.remaining(now) == m.limit {
		m.used, m.end = 0, now+m.period
		if m.align != nil {
			m.end -= (now - *m.align) % m.period
		}
	}
	m.used += units
}

func (m *windowModel) refund(_, units int64) { m.used = max(0, m.used-units) }

type admission struct{ at, units int64 }

type logModel struct {
	limit, period int64
	log           []admission
}

func (m *logModel) sumUnits(from, until int64) (units int64) {
	for _, a := range m.log {
		if from <= a.at && a.at < until {
			units += a.units
		}
	}
	return units
}

func (m *logModel) remaining(now int64) int64 { return m.limit - m.sumUnits(now-m.period+1, now+1) }

func (m *logModel) take(now, units int64) { m.log = append(m.log, admission{now, units}) }

func (m *logModel) returnUnits(units, from, until int64) {
	for i, a := range slices.Backward(m.log) {
		if from <= a.at && a.at < until {
			returned := min(units, a.units)
			m.log[i].units -= returned
			units -= returned
		}
	}
}

func (m *logModel) refund(now, units int64) { m.returnUnits(units, now-m.period+1, now+1) }

type counterModel struct{ logModel }

func (m *counterModel) remaining(now int64) int64 {
	start := now - now%m.period
	inView := newRatio(m.sumUnits(start-m.period, start), start+m.period-now, m.period)
	return m.limit - m.sumUnits(start, start+m.period) - roundDown(inView)
}

func (m *counterModel) refund(now, units int64) { m.returnUnits(units, now-now%m.period, now+1) }
