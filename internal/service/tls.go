package service

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"
)

// TLSFiles names PEM files. The zero value means no TLS.
type TLSFiles struct {
	Certificate, Key string
	// CA verifies the other side. On a listener it makes a client certificate mandatory.
	CA string
	// PeerName, if not empty, is a DNS name or IP address that the other side's certificate must have.
	PeerName string
}

func (f TLSFiles) readFiles() ([]fileContent, error) {
	if (f.Certificate == "") != (f.Key == "") {
		return nil, errors.New("a TLS certificate and its key must be given together")
	}
	var paths []string
	if f.Certificate != "" {
		paths = append(paths, f.Certificate, f.Key)
	}
	if f.CA != "" {
		paths = append(paths, f.CA)
	}
	return readFiles(paths...)
}

// parseFiles takes the result of readFiles. The pool is nil without a CA.
func (f TLSFiles) parseFiles(contents []fileContent) (certificates []tls.Certificate, pool *x509.CertPool, err error) {
	if f.Certificate != "" {
		certificate, err := tls.X509KeyPair([]byte(contents[0].data), []byte(contents[1].data))
		if err != nil {
			return nil, nil, fmt.Errorf("%s and %s: %w", f.Certificate, f.Key, err)
		}
		certificates = append(certificates, certificate)
	}
	if f.CA != "" {
		if pool = x509.NewCertPool(); !pool.AppendCertsFromPEM([]byte(contents[len(contents)-1].data)) {
			return nil, nil, fmt.Errorf("%s: the file has no PEM certificate", f.CA)
		}
	}
	return certificates, pool, nil
}

// loadClientConfig reads the files for an outgoing connection.
func (f TLSFiles) loadClientConfig() (*tls.Config, error) {
	contents, err := f.readFiles()
	if err != nil {
		return nil, err
	}
	certificates, pool, err := f.parseFiles(contents)
	return &tls.Config{Certificates: certificates, RootCAs: pool, ServerName: f.PeerName}, err
}

// watchTLSFiles returns a listener's configuration, which follows changes to the files. It is nil without TLS.
func (s *Service) watchTLSFiles(source string, files TLSFiles, protocols ...string) (*tls.Config, error) {
	switch {
	case files == TLSFiles{}:
		return nil, nil
	case files.Certificate == "":
		return nil, fmt.Errorf("%s: TLS needs a certificate and its key", source)
	case files.PeerName != "" && files.CA == "":
		return nil, fmt.Errorf("%s: the client name %q needs a client CA", source, files.PeerName)
	}
	var current atomic.Pointer[tls.Config]
	err := s.addWatcher(source, files.readFiles, func(contents []fileContent) error {
		certificates, pool, err := files.parseFiles(contents)
		if err != nil {
			return err
		}
		config := &tls.Config{Certificates: certificates, ClientCAs: pool, NextProtos: protocols}
		if pool != nil {
			config.ClientAuth = tls.RequireAndVerifyClientCert
		}
		if files.PeerName != "" {
			config.VerifyConnection = func(state tls.ConnectionState) error {
				return state.PeerCertificates[0].VerifyHostname(files.PeerName)
			}
		}
		current.Store(config)
		return nil
	})
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return current.Load(), nil }}, err
}
