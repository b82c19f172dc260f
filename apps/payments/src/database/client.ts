import pg from 'pg';

/**
 * A pool hands a new client over before anything listens for its errors, and an `error` event that
 * nobody hears ends the process. The client's queries reject too, which is where callers learn of it.
 */
export class Client extends pg.Client {
  constructor(config?: pg.ClientConfig) {
    super(config);
    this.on('error', () => {});
  }
}
