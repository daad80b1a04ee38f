package batch

// Reply is a script's answer to one caller: the fields that the manifest lists, in order, then the trailer
// if one was asked for.
type Reply struct {
	// Resent says that an earlier attempt at this call got no answer. That attempt may have run, or may yet.
	Resent bool

	// One of these is the reply to the whole script call.
	integers []int64
	values   []any
	// The caller's part of it.
	start, width, trailerCount int32
}

// Len returns the number of values.
func (r Reply) Len() int { return int(r.width + r.trailerCount) }

func (r Reply) getIndex(field int) int {
	if field < 0 || field >= r.Len() {
		panic("sluice: the reply has no such field")
	}
	if field < int(r.width) {
		return int(r.start) + field
	}
	return len(r.integers) + len(r.values) - 1
}

// Value returns a field as an int64, a string or an []any of those.
func (r Reply) Value(field int) any {
	if r.integers != nil {
		return r.integers[r.getIndex(field)]
	}
	return r.values[r.getIndex(field)]
}

// Int returns a field that is an integer.
func (r Reply) Int(field int) int64 {
	if r.integers != nil {
		return r.integers[r.getIndex(field)]
	}
	number, _ := r.Value(field).(int64)
	return number
}

// Text returns a field that is a string.
func (r Reply) Text(field int) string {
	text, _ := r.Value(field).(string)
	return text
}

// List returns a field that is a nested array.
func (r Reply) List(field int) []any {
	list, _ := r.Value(field).([]any)
	return list
}
