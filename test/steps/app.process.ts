// An app for tests to kill and freeze. A request stops where its key says, until it is told to go on.
import { once, setMaxListeners } from 'node:events';
import { startApp } from '../support/app.js';
import { scripted } from '../support/scripted.controller.js';
import { stripeCheckout } from './checkout.js';
import { threeSteps } from './three-steps.js';

const { database, route, stripe } = JSON.parse(process.argv[2]);
setMaxListeners(0, process);

async function at(key, point, stepKey?) {
  if (stepKey) process.send({ key, stepKey });
  if (!key.endsWith(point)) return;
  process.send({ key, hasStopped: true });
  await once(process, 'message');
}

const { script, controller } = scripted(route);
script.handler = stripe
  ? stripeCheckout(new (await import('stripe')).default('sk_test_mock', stripe))
  : threeSteps(at);
const { idempotency, url } = await startApp({ database, controllers: [controller] });

const store = await idempotency.engine.store();
const claimKey = store.claim.bind(store);
store.claim = async (request) => {
  const result = await claimKey(request);
  if (result.state !== 'claimed') return result;
  const stopAround = (owner, method, nameOf) => {
    const original = owner[method].bind(owner);
    owner[method] = async (...args) => {
      await at(request.id.key, `before ${nameOf(...args)}`);
      await original(...args);
      await at(request.id.key, `after ${nameOf(...args)}`);
    };
  };
  const { claim } = result;
  stopAround(claim.steps, 'start', (_, position) => `the start of step ${position + 1}`);
  stopAround(claim.steps, 'finish', (_, position) => `the end of step ${position + 1}`);
  stopAround(claim, 'commit', () => 'the answer');
  return result;
};
process.on('disconnect', () => process.exit());
process.send(url);
