// The shop, for tests to kill. Each key's work stops for good at the commit that its name gives.
import { startShop } from './shop.js';

const shop = await startShop(JSON.parse(process.argv[2]));
const store = await shop.idempotency.engine.store();
const claimKey = store.claim.bind(store);
store.claim = async (request) => {
  const result = await claimKey(request);
  if (result.state !== 'claimed') return result;
  const { key } = request.id;
  let commits = 0;
  const stopAt = (point) =>
    key.endsWith(point) && new Promise(() => process.send({ key, hasStopped: true }));
  const stopAround = (owner, method) => {
    const original = owner[method].bind(owner);
    owner[method] = async (...args) => {
      await stopAt(` before commit ${++commits}`);
      await original(...args);
      await stopAt(` after commit ${commits}`);
    };
  };
  for (const method of ['start', 'finish', 'turn']) stopAround(result.claim.steps, method);
  // commitFailure() ends in commit().
  stopAround(result.claim, 'commit');
  return result;
};
shop.at = (part, { id }, stepKey) => void (stepKey && process.send({ key: id, part, stepKey }));
process.on('message', (key) => void shop.idempotency.resume({ clientId: 'alice', key }));
process.on('disconnect', () => process.exit());
process.send(shop.url);
