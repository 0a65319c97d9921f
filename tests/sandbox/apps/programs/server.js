// An HTTP server on the given address, which answers with the file "page" and the request's path.
// It reads the file anew for one request in 100.
const fs = require('fs');
const http = require('http');

const [host, port] = process.argv[2].split(':');
const cached = fs.readFileSync('page', 'utf8');
process.on('SIGTERM', () => process.exit(0));
http.createServer((request, response) => {
  if (!request.url.endsWith('/0')) return response.end(cached + request.url);
  // This goes through the pool of threads.
  fs.readFile('page', 'utf8', (error, page) => {
    if (error) throw error;
    response.end(page + request.url);
  });
}).listen(port, host);
