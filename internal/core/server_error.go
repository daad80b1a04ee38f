package core

import (
	"errors"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Codes for the server errors that have none of their own.
const (
	CodeUnknownCommand   = "UNKNOWNCOMMAND"
	CodeFunctionNotFound = "NOFUNCTION"
	CodeLibraryExists    = "LIBRARYEXISTS"
	// codeNonLocalKey means that a script was aborted because it accessed an absent key of a migrating slot.
	codeNonLocalKey = "NONLOCAL"
	// codeKeyDenied is a NOPERM for a declared key, so the script did not start.
	codeKeyDenied = "NOPERMKEY"
)

// uncodedErrors is the only place where Sluice matches the text of a server error. The first matching row applies.
var uncodedErrors = []struct{ serverCode, text, code string }{
	// Redis 6.2 reports the error of a command inside a script as ERR, with the original code in the text.
	{"ERR", "-READONLY ", "READONLY"},
	{"ERR", "-OOM ", "OOM"},
	{"ERR", "-NOREPLICAS ", "NOREPLICAS"},
	{"ERR", "cluster is down", "CLUSTERDOWN"},
	{"ERR", "a non local key ", codeNonLocalKey},
	{"ERR", "unknown command", CodeUnknownCommand},
	{"ERR", "Function not found", CodeFunctionNotFound},
	{"ERR", "already exists", CodeLibraryExists},
	{"NOPERM", "script", "NOPERM"},
	{"NOPERM", "key", codeKeyDenied},
}

// GetErrorCode returns the code of the server's error reply in err, or "" if err is not an error reply.
func GetErrorCode(err error) string {
	code, _ := parseServerError(err)
	return code
}

// parseServerError splits an error reply into its code and the rest. The code is "" if err is not an error reply.
func parseServerError(err error) (code, detail string) {
	reply, isReply := errors.AsType[redis.Error](err)
	if !isReply {
		return "", ""
	}
	code, detail, _ = strings.Cut(reply.Error(), " ")
	for _, row := range uncodedErrors {
		if code == row.serverCode && strings.Contains(detail, row.text) {
			return row.code, detail
		}
	}
	return code, detail
}

// isItemError reports whether one item can fail a whole script call with code, before the script writes anything.
func isItemError(code string) bool {
	return slices.Contains([]string{"BADARG", "BADSTATE", "TRYAGAIN", "MOVED", "ASK", "CROSSSLOT", codeKeyDenied}, code)
}

// isTopologyError reports whether code means that the slot map may be stale. The call did not run.
func isTopologyError(code string) bool {
	return slices.Contains([]string{"MOVED", "ASK", "CLUSTERDOWN", "READONLY", "MASTERDOWN"}, code)
}

// isTransientError reports whether the same node may accept the call later. The call did not run.
func isTransientError(code string) bool {
	return slices.Contains([]string{"LOADING", "TRYAGAIN", "BUSY", "NOREPLICAS"}, code)
}
