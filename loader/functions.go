package loader

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/mod/semver"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/core/topology"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

// Errors of LoadFunctions, for errors.Is.
var (
	// ErrLibraryConflict means that a node has a function library which only force replaces.
	ErrLibraryConflict = errors.New("sluice: another function library is installed")
	// ErrNoFunctions means that a node does not have Redis Functions, which came with Redis 7.
	ErrNoFunctions = errors.New("sluice: the server has no Redis Functions")
)

// LibraryState says how a node's function library compares with this release's.
type LibraryState string

// The states of a node's function library.
const (
	LibraryCurrent     LibraryState = "current"
	LibraryAbsent      LibraryState = "absent"
	LibraryOlder       LibraryState = "older"
	LibraryNewer       LibraryState = "newer"
	LibraryDifferent   LibraryState = "different"   // another build of this release, or one that has no valid version
	LibraryUnsupported LibraryState = "unsupported" // the server has no FCALL
	LibraryUnknown     LibraryState = "unknown"     // Err says why
)

// LibraryStatus is the function library of one node.
type LibraryStatus struct {
	Address string
	State   LibraryState
	// Version and Digest are what the function sluice_version answers.
	Version, Digest string
	// Err is why the node could not be asked, or did not take the library.
	Err error
}

// Installed reports whether the node is known to have a library, of whichever release.
func (s LibraryStatus) Installed() bool {
	return s.State != LibraryAbsent && s.State != LibraryUnsupported && s.State != LibraryUnknown
}

// VerifyFunctions reports which function library each node has.
func (c *Client) VerifyFunctions(ctx context.Context) ([]LibraryStatus, error) {
	return visitNodes(ctx, c, func(node topology.Node) (LibraryStatus, error) {
		status := getLibraryStatus(ctx, node)
		return status, status.Err
	})
}

// LoadFunctions installs the function library on every node, for programs that use FCALL. Client does not need it.
//
// It replaces an older release. If any node has a newer one, or another build of this one, it changes no node
// and returns ErrLibraryConflict, unless force is set.
func (c *Client) LoadFunctions(ctx context.Context, force bool) ([]LibraryStatus, error) {
	statuses, err := c.VerifyFunctions(ctx)
	for _, status := range statuses {
		if conflictErr := status.checkReplaceable(force); conflictErr != nil && err == nil {
			err = fmt.Errorf("%s: %w", status.Address, conflictErr)
		}
	}
	if err != nil && (!force || errors.Is(err, ErrNoFunctions)) {
		return statuses, err
	}
	return visitNodes(ctx, c, func(node topology.Node) (LibraryStatus, error) {
		status := installLibrary(ctx, node, force)
		return status, status.Err
	})
}

func installLibrary(ctx context.Context, node topology.Node, force bool) LibraryStatus {
	status := getLibraryStatus(ctx, node) // again, since another release may be loading at the same time
	if !force && (status.Err != nil || status.State == LibraryCurrent) {
		return status
	}
	if status.Err = status.checkReplaceable(force); status.Err != nil {
		return status
	}
	load := node.Client.FunctionLoad
	if force || status.State == LibraryOlder {
		load = node.Client.FunctionLoadReplace
	}
	status.Err = load(ctx, lua.Library).Err()
	switch {
	case status.Err == nil:
		return LibraryStatus{Address: node.Address, State: LibraryCurrent, Version: sha.Version, Digest: sha.Read().LibraryDigest}
	case !force && core.GetErrorCode(status.Err) == core.CodeLibraryExists:
		if status = getLibraryStatus(ctx, node); status.State != LibraryCurrent {
			status.Err = fmt.Errorf("%w: the name sluice is taken", ErrLibraryConflict)
		}
	}
	return status
}

func (s LibraryStatus) checkReplaceable(force bool) error {
	switch {
	case s.State == LibraryUnsupported:
		return ErrNoFunctions
	case !force && (s.State == LibraryNewer || s.State == LibraryDifferent):
		return fmt.Errorf("%w: release %q is %s", ErrLibraryConflict, s.Version, s.State)
	}
	return nil
}

func getLibraryStatus(ctx context.Context, node topology.Node) LibraryStatus {
	status := LibraryStatus{Address: node.Address, State: LibraryDifferent}
	reply, err := node.Client.FCall(ctx, "sluice_version", nil).Result()
	switch fields, _ := reply.([]any); {
	case core.GetErrorCode(err) == core.CodeFunctionNotFound:
		status.State = LibraryAbsent
	case core.GetErrorCode(err) == core.CodeUnknownCommand:
		status.State = LibraryUnsupported
	case err != nil:
		status.State, status.Err = LibraryUnknown, err
	case len(fields) >= 2:
		status.Version, status.Digest = fmt.Sprint(fields[0]), fmt.Sprint(fields[1])
		status.State = compareLibrary(status.Version, status.Digest)
	}
	return status
}

func compareLibrary(version, digest string) LibraryState {
	installed := "v" + version
	switch order := semver.Compare(installed, "v"+sha.Version); {
	case version == sha.Version && digest == sha.Read().LibraryDigest:
		return LibraryCurrent
	case !semver.IsValid(installed) || order == 0:
		return LibraryDifferent
	case order < 0:
		return LibraryOlder
	}
	return LibraryNewer
}
