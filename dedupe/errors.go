package dedupe

import "errors"

// Errors for errors.Is. Any other is the work's own, or one of package loader.
var (
	// ErrInProgress means that another attempt is running. It may yet fail, so try again later.
	ErrInProgress = errors.New("sluice: the work is in progress elsewhere")
	// ErrDone means that the work has been done. The error is a *DoneError.
	ErrDone = errors.New("sluice: the work has been done")
	// ErrMismatch means that the id is in use for another payload.
	ErrMismatch = errors.New("sluice: the id is in use for another payload")
	// ErrLost means that a claim expired, so that another attempt may run.
	ErrLost = errors.New("sluice: the claim was lost")
	// ErrNotRecorded means that the work succeeded, and that Redis has not confirmed its record.
	ErrNotRecorded = errors.New("sluice: the work is done, but not recorded")
	// ErrTooLarge means that the work is recorded as done, without its result, which was over MaxResult.
	ErrTooLarge = errors.New("sluice: the work is done, but its result was too large to keep")
)

// DoneError is the error of Claim when the work has been done.
type DoneError struct {
	// Result is what the first attempt gave to Complete, unless that was TooLarge.
	Result   []byte
	TooLarge bool
}

func (*DoneError) Error() string { return ErrDone.Error() }

// Unwrap returns ErrDone.
func (*DoneError) Unwrap() error { return ErrDone }
