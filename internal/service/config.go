package service

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/service/envoy"
	"github.com/sluice/sluice/internal/yamlfile"
)

// routesHandler is the result of one call of Options.BuildRoutes.
type routesHandler struct {
	http.Handler
	cancel context.CancelFunc
}

func (s *Service) readConfigFiles() ([]fileContent, error) {
	var paths []string
	for _, root := range s.options.ConfigPaths {
		found, err := findFiles(root, isYAMLFile)
		if err != nil {
			return nil, err
		}
		if len(found) == 0 {
			return nil, fmt.Errorf("%s: the directory has no *.yaml or *.yml file", root)
		}
		paths = append(paths, found...)
	}
	if root := s.options.RuntimeDirectory; root != "" {
		found, err := findFiles(root, func(string) bool { return true })
		if err != nil {
			return nil, err
		}
		paths = append(paths, found...)
	}
	return readFiles(paths...)
}

func isYAMLFile(name string) bool {
	return slices.Contains([]string{".yaml", ".yml"}, strings.ToLower(filepath.Ext(name)))
}

// findFiles returns root if it is a file, and otherwise the accepted files below it, following symbolic links.
// It skips hidden names: a Kubernetes volume has each file a second time under "..data".
func findFiles(root string, isAccepted func(name string) bool) ([]string, error) {
	if info, err := os.Stat(root); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return []string{root}, nil
	}
	entries, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(root, entry.Name())
		if strings.HasPrefix(name, ".") || strings.HasSuffix(name, "~") {
			continue
		}
		if info, err := os.Stat(path); isAccepted(name) || err == nil && info.IsDir() {
			found, err := findFiles(path, isAccepted)
			if err != nil {
				return nil, err
			}
			paths = append(paths, found...)
		}
	}
	return paths, nil
}

// applyConfigFiles replaces the whole config, or nothing if any file is invalid.
func (s *Service) applyConfigFiles(contents []fileContent) error {
	sources, routesFiles, parseErr := s.parseConfigFiles(contents)
	config, envoyErr := s.envoy.Compile(sources)
	if parseErr != nil {
		return errors.Join(parseErr, envoyErr)
	}
	routes, routesErr := s.buildRoutes(routesFiles)
	if err := errors.Join(envoyErr, routesErr); err != nil {
		routes.cancel()
		return err
	}
	if s.options.XDS == nil {
		s.envoy.SetConfig(config)
	}
	if previous := s.routes.Swap(routes); previous != nil {
		previous.cancel()
	}
	if len(contents) == 0 && s.options.XDS == nil {
		s.logger.Warn("there is no config file, so no request is limited")
	}
	return nil
}

func (s *Service) parseConfigFiles(contents []fileContent) (sources []*envoy.Source, routesFiles []*yamlfile.File, err error) {
	var errs []error
	for _, content := range contents {
		file, err := yamlfile.Parse(content.path, []byte(content.data))
		switch {
		case err != nil:
		case file.HasKey("routes"):
			routesFiles = append(routesFiles, file)
		case !file.HasKey("domain") && !file.HasKey("descriptors"):
			err = file.Errorf(0, "expected a top-level key domain (Envoy's format) or routes (Sluice's format)")
		case s.options.XDS != nil:
			err = file.Errorf(0, "a file cannot define a domain while CONFIG_TYPE is GRPC_XDS_SOTW")
		default:
			var source *envoy.Source
			if source, err = envoy.DecodeFile(file); err == nil {
				sources = append(sources, source)
			}
		}
		errs = append(errs, err)
	}
	return sources, routesFiles, errors.Join(errs...)
}

// buildRoutes returns a routesHandler whose cancel must be called, even with an error.
func (s *Service) buildRoutes(files []*yamlfile.File) (routes *routesHandler, err error) {
	ctx, cancel := context.WithCancel(s.ctx)
	routes = &routesHandler{http.NotFoundHandler(), cancel}
	if len(files) == 0 && s.options.Upstream == nil {
		return routes, nil
	}
	if s.options.BuildRoutes == nil {
		return routes, errors.New("routes and an upstream need Options.BuildRoutes")
	}
	routes.Handler, err = s.options.BuildRoutes(ctx, RoutesInput{Files: files, Upstream: s.options.Upstream, Client: s.client, Logger: s.logger})
	return routes, err
}
