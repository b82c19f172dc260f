import { ServerResponse } from 'node:http';

/**
 * Makes a response whose client has gone look open, and returns the function that undoes this.
 * `pipeline()` and `res.download()` would otherwise give up on an answer that the retry needs.
 */
export function hideHangUp(response: object): () => void {
  // The members are Node's own for HTTP/1; an HTTP/2 response has only getters.
  if (!(response instanceof ServerResponse)) return () => undefined;
  const { socket } = response;
  Object.assign(response, { destroyed: false, _closed: false, socket: null });
  return () => void Object.assign(response, { destroyed: true, _closed: true, socket });
}
