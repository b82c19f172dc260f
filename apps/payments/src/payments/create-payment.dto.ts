import { ApiProperty, ApiPropertyOptional } from '@nestjs/swagger';
import { IsIn, IsOptional, Matches } from 'class-validator';
import { CURRENCIES, IsAmount } from '../money.js';
import { TEST_CARDS, type ChargeRequest } from '../processor/processor.types.js';

export class CreatePayment implements ChargeRequest {
  @IsAmount()
  amount!: number;

  @ApiProperty({ enum: CURRENCIES })
  @IsIn(CURRENCIES)
  currency!: string;

  @ApiProperty({ enum: TEST_CARDS, description: '`tok_flaky` answers 502 once, then succeeds' })
  @IsIn(TEST_CARDS)
  card!: ChargeRequest['card'];

  @ApiPropertyOptional({ description: 'Your own name for the payment', example: 'order-1' })
  @IsOptional()
  @Matches(/^[^\p{Control}\p{Surrogate}]{1,100}$/u, {
    message: 'reference must be 1 to 100 characters of text, with no control characters',
  })
  reference?: string;
}
