package source

import (
	"path/filepath"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// StandardParams is the only argument of a fastcgi_param, uwsgi_param or scgi_param that stands for
// the parameters that come with nginx.
const StandardParams = "standard"

const (
	stockFastCGI = "fastcgi_param standard; fastcgi_param REMOTE_USER $remote_user;"
	stockScript  = "fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;"
)

// stockIncludes holds, for the files that come with nginx or certbot, the part that matters here.
var stockIncludes = map[string]string{
	"koi-utf": "", "koi-win": "", "win-utf": "", "options-ssl-nginx.conf": "",
	"mime.types":     "types { standard; }",
	"fastcgi_params": stockFastCGI,
	"fastcgi.conf":   stockFastCGI + stockScript,
	"uwsgi_params":   "uwsgi_param standard;",
	"scgi_params":    "scgi_param standard;",
	"proxy_params": `proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
		proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-Forwarded-Proto $scheme;`,
	"fastcgi-php.conf": `fastcgi_split_path_info ^(.+?\.php)(/.*)$; try_files $fastcgi_script_name =404;
		set $path_info $fastcgi_path_info; fastcgi_param PATH_INFO $path_info; fastcgi_index index.php;` + stockFastCGI + stockScript,
}

// standIn returns the statements that take the place of a file that cannot be read.
func (src *Source) standIn(s nginx.Statement, name string) []nginx.Statement {
	stock, known := stockIncludes[filepath.Base(name)]
	if !known {
		src.Incomplete = true
		return []nginx.Statement{{At: s.At, Name: s.Name, Args: []string{name}}}
	}
	src.Notes = append(src.Notes, Note{s, s.Args[0] + " is not here; the stock file is assumed"})
	statements, _ := nginx.Parse(name, stock, "", nginx.Dialect{Locate: func(int) nginx.Position { return s.At }}) // our own text
	return statements
}
