// Package sandbox is what the two copies of a server share: a temporary folder with stand-ins for
// files and certificates, processes that cannot outlive verify, and the limits in force for a run.
package sandbox

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// FileMark begins the text of a stand-in file. The path of the real file follows.
const FileMark = "the file "

// Folder is the only place where verify and the copies write.
type Folder struct {
	Dir string
	// Files is put before each path from which a copy serves, so that no real file is served.
	Files string
	// Certificate is a throw-away one, whose two parts are also at CertFile and KeyFile.
	Certificate       tls.Certificate
	CertFile, KeyFile string

	files *os.Root
}

// NewFolder makes a temporary folder. Remove deletes it.
func NewFolder() (*Folder, error) {
	made, err := os.MkdirTemp("", "caddy-limits-verify-")
	if err != nil {
		return nil, err
	}
	f := &Folder{Dir: made}
	if err := f.prepare(); err != nil {
		f.Remove()
		return nil, err
	}
	return f, nil
}

func (f *Folder) prepare() error {
	dir, err := filepath.Abs(f.Dir)
	if err != nil {
		return err
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return err
	}
	if strings.ContainsAny(dir, "${}*?[") {
		return errors.New("the servers would misread the temporary folder's name, " + dir + "; set TMPDIR to a plain one")
	}
	f.Dir, f.Files = dir, filepath.Join(dir, "files")
	f.CertFile, f.KeyFile = f.Path("cert.pem"), f.Path("key.pem")
	// A path that is built from a root gets the prefix twice. This link makes that the same file.
	twice := filepath.Join(f.Files, f.Files[len(filepath.VolumeName(f.Files)):])
	if err := os.MkdirAll(filepath.Dir(twice), 0o700); err != nil {
		return err
	}
	if err := os.Symlink(f.Files, twice); err != nil {
		return err
	}
	f.files, err = os.OpenRoot(f.Files)
	return err
}

// Remove deletes the folder.
func (f *Folder) Remove() {
	if f.files != nil {
		f.files.Close()
	}
	os.RemoveAll(f.Dir)
}

// Path returns the path of a file in the folder.
func (f *Folder) Path(name string) string { return filepath.Join(f.Dir, name) }

// StandIn returns the path that a copy uses for a real one. A relative path starts at base.
func (f *Folder) StandIn(path, base string) string {
	if !strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "$") && !strings.HasPrefix(path, "{") {
		path = filepath.Join(base, path)
	}
	if strings.Contains(path, "../") || strings.HasSuffix(path, "/..") {
		path = filepath.Clean("/"+path) + path[len(strings.TrimSuffix(path, "/")):]
	}
	return f.Files + path
}

func inside(path string) string { return "." + filepath.Clean("/"+path) }

// AddFiles makes a stand-in for each real path. One that ends in a slash is a folder. Where two
// paths need a file and a folder of one name the folder wins, and an impossible name is skipped:
// both copies then see the same gap.
func (f *Folder) AddFiles(paths []string) {
	for _, path := range paths {
		_ = f.files.MkdirAll(inside(path[:strings.LastIndex(path, "/")+1]), 0o700)
	}
	for _, path := range paths {
		if !strings.HasSuffix(path, "/") {
			_ = f.files.WriteFile(inside(path), []byte(FileMark+inside(path)[1:]+"\n"), 0o600)
		}
	}
}

// Grow makes a stand-in file long enough to keep a download going.
func (f *Folder) Grow(path string, size int64) error {
	file, err := f.files.OpenFile(inside(path), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Truncate(size)
}

// MakeCertificate makes a self-signed certificate for the names.
func (f *Folder) MakeCertificate(names []string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{DNSNames: names, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	f.Certificate = tls.Certificate{Certificate: [][]byte{cert}, PrivateKey: key}
	return errors.Join(
		os.WriteFile(f.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600),
		os.WriteFile(f.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600),
	)
}
