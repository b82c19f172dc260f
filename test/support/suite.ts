import { startApp } from './app.js';
import { scripted } from './scripted.controller.js';

/** `route` and `decorators` go to the scripted controller; `store` makes a store other than Postgres. */
async function startScripted(config) {
  const { script, controller } = scripted(config.route, ...(config.decorators ?? []));
  const options = { ...config.options, ...(config.store && { store: config.store() }) };
  const controllers = [controller, ...(config.controllers ?? [])];
  return { script, ...(await startApp({ ...config, options, controllers })) };
}

/** One app for the enclosing `describe`, emptied before each test. The result fills in at start. */
export function useApp(config = {}) {
  const t = {};
  beforeAll(async () => void Object.assign(t, await startScripted(config)));
  beforeEach(() => (t.script.reset(), t.reset()));
  afterAll(() => t.close?.());
  return t;
}

const started = [];

/** An app for one test. Call `closeApps` in `afterEach`. */
export async function oneApp(config = {}) {
  const t = await startScripted(config);
  started.push(t);
  return t;
}

export const closeApps = () => Promise.all(started.splice(0).map((t) => t.close()));
