import { storeTests } from './suite/stores.js';
import { vaultTests } from './suite/vault.js';

describe('sealing and erasure', storeTests);
describe('the vault', vaultTests);
