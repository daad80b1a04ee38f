package service

import (
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

const (
	pollInterval = 500 * time.Millisecond
	maxFileBytes = 16 << 20
)

type fileContent struct{ path, data string }

func readFiles(paths ...string) ([]fileContent, error) {
	contents := make([]fileContent, len(paths))
	for i, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
		_ = file.Close()
		if err != nil {
			return nil, err
		}
		if len(data) > maxFileBytes {
			return nil, fmt.Errorf("%s: the file exceeds %d MiB", path, maxFileBytes>>20)
		}
		contents[i] = fileContent{path, string(data)}
	}
	return contents, nil
}

// snapshot is the outcome of reading a set of files.
type snapshot struct {
	contents []fileContent
	err      error
}

func (s snapshot) isEqual(other snapshot) bool {
	return slices.Equal(s.contents, other.contents) && fmt.Sprint(s.err) == fmt.Sprint(other.err)
}

// fileWatcher applies a set of files whenever their content changes. Polling the content, unlike file system events,
// sees a replaced symbolic link at any depth, and works on network and container mounts.
type fileWatcher struct {
	source            string // for logs and metrics
	read              func() ([]fileContent, error)
	apply             func([]fileContent) error
	lastRead, handled snapshot
}

// addWatcher applies the files once, and registers them for watchFiles.
func (s *Service) addWatcher(source string, read func() ([]fileContent, error), apply func([]fileContent) error) error {
	watcher := &fileWatcher{source: source, read: read, apply: apply}
	s.watchers = append(s.watchers, watcher)
	watcher.poll()
	s.metrics.configValid.WithLabelValues(source).Set(1)
	return watcher.applyLastRead()
}

// poll reports whether the files have changed and were the same at the previous poll. The second condition avoids
// applying a file that is half written, or a mix of two versions of a directory.
func (w *fileWatcher) poll() bool {
	previous := w.lastRead
	w.lastRead.contents, w.lastRead.err = w.read()
	return w.lastRead.isEqual(previous) && !w.lastRead.isEqual(w.handled)
}

func (w *fileWatcher) applyLastRead() error {
	if w.handled = w.lastRead; w.handled.err != nil {
		return w.handled.err
	}
	return w.apply(w.handled.contents)
}

// Reload makes the service apply its config and TLS files again, changed or not. It does not wait for the result.
func (s *Service) Reload() {
	select {
	case s.reloadRequests <- struct{}{}:
	default:
	}
}

func (s *Service) watchFiles() {
	for {
		isForced := false
		select {
		case <-time.After(pollInterval):
		case <-s.reloadRequests:
			isForced = true
		case <-s.ctx.Done():
			return
		}
		for _, watcher := range s.watchers {
			if watcher.poll() || isForced {
				s.reportReload(watcher.source, watcher.applyLastRead())
			}
		}
	}
}

func (s *Service) reportReload(source string, err error) {
	s.publishHealth()
	s.metrics.recordReload(source, err)
	if err != nil {
		s.logger.Error("reload failed, and the last valid version stays in effect", "source", source, "error", err)
	} else {
		s.logger.Info("reloaded", "source", source)
	}
}
