package testredis

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// getCertificatePEM returns a self-signed certificate for 127.0.0.1, followed by its key.
var getCertificatePEM = sync.OnceValues(func() ([]byte, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(24 * time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(private)
	return append(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), err
})

func buildTLSConfig(t T, dir string, port int) []string {
	path := filepath.Join(dir, "identity.pem")
	text, err := getCertificatePEM()
	if err == nil {
		err = os.WriteFile(path, text, 0o600)
	}
	if err != nil {
		t.Fatalf("making a certificate: %v", err)
	}
	return []string{
		fmt.Sprintf("tls-port %d", port), "tls-auth-clients no",
		fmt.Sprintf("tls-cert-file %q", path), fmt.Sprintf("tls-key-file %q", path),
	}
}

func newClientTLSConfig() *tls.Config {
	text, _ := getCertificatePEM() // the server was started with it
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(text)
	return &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
}
